#pragma once

#include "tensor/source.h"

namespace weightpulse {

/// The caller's tensors, checked, sorted and with their ties found. Borrows their memory.
class MemorySource : public Source {
 public:
  explicit MemorySource(const Weights& weights);
  std::unique_ptr<Reader> reader() const override;

 protected:
  std::vector<const uint8_t*> data_;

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

  uint8_t* address(const Cell& cell) const;
};

}  // namespace weightpulse
