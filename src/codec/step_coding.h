#pragma once

#include "codec/changes.h"
#include "codec/integer_list.h"
#include "tensor/dtype.h"

namespace weightpulse {

/// The `relative` coding of floats. The old exponent predicts both how likely a lane is to change
/// and how far it moves, so lanes are sorted into classes by exponent, each with its own lists.
class StepCoder {
 public:
  /// Lists the changes, and remembers their ordinals and steps for `encode`.
  Remainders compare(ByteView before, CellView after, DType dtype, Changes& changes);
  /// As `compare`, for changes that a GPU has already listed.
  void take(const Listed& listed, DType dtype);
  void encode(WireWriter& out);
  Remainders decode(WireReader& in, ByteView before, DType dtype, Changes& changes);
  /// Reads the lists for a range of `size` bytes, for a GPU to locate.
  Listed list(WireReader& in, size_t size, DType dtype);

 private:
  struct ClassLists {
    Buffer<uint32_t> ordinals;
    Buffer<int32_t> steps;
  };

  size_t read_lists(WireReader& in, size_t size, DType dtype);
  kernels::ClassIndex& index();

  kernels::ClassRule rule_ = {};
  /// Whether most of the last compared block changed. Only affects the choice of kernel.
  bool was_dense_ = false;
  std::array<ClassLists, kernels::kClasses> classes_;
  std::unique_ptr<kernels::ClassIndex> index_;
  Buffer<uint32_t> sizes_;
  Buffer<uint32_t> keys_;
  Buffer<uint8_t> values_;
  Comparer comparer_;
  ListWriter writer_;
  ListReader reader_;
};

}  // namespace weightpulse
