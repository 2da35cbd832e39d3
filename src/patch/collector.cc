#include "patch/collector.h"

namespace weightpulse {

void Collector::open(const Cell& cell, ByteView old) {
  cell_ = cell;
  old_ = old;
  bytes_.reset(cell.size);
  marks_.assign(divide_up(cell.size / unit_, 64), 0);
}

void Collector::add(size_t offset, SparseCoder::Lanes lanes, unsigned width) {
  const int shift = std::countr_zero(unit_);
  kernels::with_lane_type(width, [&](auto lane) {
    for (size_t i = 0; i < lanes.positions.size(); ++i) {
      const size_t at = offset + lanes.positions[i] * sizeof(lane);
      const size_t element = at >> shift;
      const uint64_t mark = uint64_t{1} << element % 64;
      if (sizeof(lane) < unit_ && !old_.empty() && (marks_[element / 64] & mark) == 0)
        std::copy_n(&old_[element * unit_], unit_, &bytes_[element * unit_]);
      marks_[element / 64] |= mark;
      store(&bytes_[at], load<decltype(lane)>(&lanes.values[i * sizeof(lane)]));
    }
  });
}

MutableByteView Collector::cover(size_t offset, size_t size) {
  for (size_t element = offset / unit_; element < (offset + size) / unit_; ++element)
    marks_[element / 64] |= uint64_t{1} << element % 64;
  return {&bytes_[offset], size};
}

void Collector::close() {
  const size_t done = found_.positions.size();
  const auto first = static_cast<int64_t>(cell_.offset / unit_);
  for (size_t word = 0; word < marks_.size(); ++word) {
    for (uint64_t bits = marks_[word]; bits != 0; bits &= bits - 1)
      found_.positions.push_back(first + static_cast<int64_t>(64 * word) + std::countr_zero(bits));
  }
  found_.values.resize(found_.positions.size() * unit_);
  for (size_t i = done; i < found_.positions.size(); ++i)
    std::copy_n(&bytes_[(found_.positions[i] - first) * unit_], unit_, &found_.values[i * unit_]);
}

bool gives_whole(const Chain& chain, size_t tensor) {
  return std::ranges::any_of(chain.patches(), [&](const Patch& patch) {
    uint64_t dense = 0;
    for (const Segment& segment : patch.container().index().segments_of(tensor))
      dense += segment.coding == Coding::kDense ? segment.range.size : 0;
    return dense == chain.last().schema[tensor].bytes();
  });
}

DenseTensors::DenseTensors(const Chain& chain) : chain_(chain) {
  schema_ = chain.last().schema;
  ties_ = no_ties(schema_.size());
}

std::unique_ptr<Source::Reader> DenseTensors::reader() const {
  return std::make_unique<CopyingReader>(
      [replayer = std::make_shared<CellReplayer>(chain_)](const Cell& cell, MutableByteView out) {
        replayer->rebuild(cell, out);
      });
}

TensorChanges collect(const Chain& chain, size_t tensor) {
  const TensorInfo& info = chain.last().schema[tensor];
  Collector collector(info);
  SparseCoder sparse;
  PlaneCoder planes;
  Buffer<uint8_t> stored;
  for (Cell cell : cells_of({info}, {0})) {
    cell.tensor = tensor;
    collector.open(cell, {});
    for (const Patch& patch : chain.patches()) {
      for (const Segment& segment : patch.container().index().segments_in(cell)) {
        const size_t offset = segment.range.offset - cell.offset;
        WireReader in(patch.container().read(segment, stored));
        try {
          if (segment.coding == Coding::kDense) {
            planes.decode(in, info.dtype, collector.cover(offset, segment.range.size));
          } else {
            collector.add(offset, sparse.read(in, segment.range.size, info.dtype),
                          traits(info.dtype).lane_bytes);
          }
          in.expect_end();
        } catch (const CorruptData& error) {
          patch.container().corrupt(tensor, error.what());
        }
      }
    }
    collector.close();
  }
  return collector.finish();
}

}  // namespace weightpulse
