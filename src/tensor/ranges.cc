#include "tensor/ranges.h"

#include "tensor/dtype.h"

namespace weightpulse {

Range whole_tensor(const Schema& schema, size_t tensor) {
  return {tensor, 0, schema[tensor].bytes()};
}

TensorInfo flat_tensor(std::string name, DType dtype, uint64_t bytes) {
  // A cell may end inside a 6-bit element, and those are coded as bytes anyway.
  if (traits(dtype).bits == 6) dtype = DType::kU8;
  return {std::move(name), dtype, {8 * bytes / traits(dtype).bits}};
}

Schema schema_of_ranges(const Schema& schema, std::span<const Range> ranges) {
  constexpr size_t kFirstName = 1'000'000'000'000;
  Schema flat;
  for (const Range& range : ranges)
    flat.push_back(flat_tensor(std::to_string(kFirstName + flat.size()), schema[range.tensor].dtype,
                               range.size));
  return flat;
}

class RangeSource::RangeReader final : public Reader {
 public:
  explicit RangeReader(const RangeSource& source)
      : source_(source), inner_(source.inner_.reader()) {}

  CellView peek(const Cell& cell) override {
    const Range& range = source_.ranges_[cell.tensor];
    const size_t skipped = (range.offset + cell.offset) % kCellBytes;
    const uint64_t start = range.offset + cell.offset - skipped;
    const uint64_t rest = source_.inner_.schema()[range.tensor].bytes() - start;
    const CellView whole =
        inner_->peek({range.tensor, start, std::min<uint64_t>(kCellBytes, rest)});
    return {whole.data + (whole.cast != nullptr ? 2 * skipped : skipped), cell.size, whole.cast};
  }

 private:
  const RangeSource& source_;
  std::unique_ptr<Reader> inner_;
};

RangeSource::RangeSource(const Source& inner, std::vector<Range> ranges)
    : inner_(inner), ranges_(std::move(ranges)) {
  schema_ = schema_of_ranges(inner.schema(), ranges_);
  ties_ = no_ties(schema_.size());
}

GpuCell RangeSource::on_gpu(const Cell& cell) const {
  const Range& range = ranges_[cell.tensor];
  return inner_.on_gpu({range.tensor, range.offset + cell.offset, cell.size});
}

std::unique_ptr<Source::Reader> RangeSource::reader() const {
  return std::make_unique<RangeReader>(*this);
}

}  // namespace weightpulse
