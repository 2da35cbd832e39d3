#pragma once

#include <map>

#include "tensor/source.h"
#include "tensor/strided_slice.h"

namespace weightpulse {

/// The caller's tensors, checked, sorted and with their ties found. Borrows their memory.
class MemorySource : public Source {
 public:
  explicit MemorySource(const Weights& weights);
  std::unique_ptr<Reader> reader() const override;
  GpuCell on_gpu(const Cell& cell) const override;
  /// Where the bytes of a whole cell lie.
  std::vector<StridedSlice> slices(const Cell& cell) const;

  bool is_on_gpu(size_t tensor) const { return Gpu::of(devices_[tensor].get()) != nullptr; }
  /// Whether a tensor is row-major memory, and not boxes.
  bool is_flat(size_t tensor) const { return !boxed_.contains(tensor); }
  /// Where a cell of a flat tensor lies. Only the slices of a MemoryTarget may be written.
  StridedSlice slice(const Cell& cell) const;

 protected:
  struct Boxed {
    std::shared_ptr<const std::vector<Placement>> boxes;
    std::vector<std::vector<StridedSlice>> by_cell;
  };

  std::vector<const uint8_t*> data_;
  std::vector<std::shared_ptr<Device>> devices_;
  std::map<size_t, Boxed> boxed_;

 private:
  class MemoryReader;
  static Boxed cut_boxes(const Tensor& tensor);
};

/// Tensors that may be written, so none overlaps another unless the two are tied.
class MemoryTarget final : public MemorySource {
 public:
  explicit MemoryTarget(const MutableWeights& weights);
  /// Leaves out names that `wanted` lacks if they are tied to a name in `wanted`: a model in memory
  /// shows a tied output head that its checkpoint omits.
  MemoryTarget(const MutableWeights& weights, const Schema& wanted);

  /// The address of a cell of a flat tensor.
  uint8_t* address(const Cell& cell) const;
};

}  // namespace weightpulse
