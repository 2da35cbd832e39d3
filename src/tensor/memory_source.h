#pragma once

#include "tensor/panel.h"
#include "tensor/source.h"

namespace weightpulse {

/// The caller's tensors, checked, sorted and with their ties found. Borrows their memory.
class MemorySource : public Source {
 public:
  explicit MemorySource(const Weights& weights);
  std::unique_ptr<Reader> reader() const override;
  GpuCell on_gpu(const Cell& cell) const override;
  /// Where a cell lies. Only those of a MemoryTarget may be written.
  Panel panel(const Cell& cell) const;

 protected:
  std::vector<const uint8_t*> data_;
  std::vector<std::shared_ptr<Device>> devices_;

 private:
  class MemoryReader;
};

/// Tensors that may be written, so none overlaps another unless the two are tied.
class MemoryTarget final : public MemorySource {
 public:
  explicit MemoryTarget(const MutableWeights& weights);
  /// Leaves out names that `wanted` lacks if they are tied to a name that it has: a model in
  /// memory shows a tied output head that its checkpoint omits.
  MemoryTarget(const MutableWeights& weights, const Schema& wanted);

  /// For weights that are known to be on the host.
  uint8_t* address(const Cell& cell) const;
};

}  // namespace weightpulse
