#pragma once

#include "tensor/source.h"

namespace weightpulse {

/// Bytes of one tensor. A range starts where a cell starts, or else lies within one cell, so the
/// range's own cells never straddle the tensor's cells.
struct Range {
  size_t tensor;
  uint64_t offset;
  uint64_t size;

  auto operator<=>(const Range&) const = default;
};

Range whole_tensor(const Schema& schema, size_t tensor);

/// A one-dimensional tensor of `bytes` bytes that is coded in the same way as a `dtype` tensor.
TensorInfo flat_tensor(std::string name, DType dtype, uint64_t bytes);

/// A flat tensor for each range, named so that their order is kept.
Schema schema_of_ranges(const Schema& schema, std::span<const Range> ranges);

/// Ranges of another source, as untied tensors of their own. `inner` must outlive the RangeSource.
class RangeSource final : public Source {
 public:
  RangeSource(const Source& inner, std::vector<Range> ranges);
  std::unique_ptr<Reader> reader() const override;
  GpuCell on_gpu(const Cell& cell) const override;

 private:
  class RangeReader;
  const Source& inner_;
  std::vector<Range> ranges_;
};

}  // namespace weightpulse
