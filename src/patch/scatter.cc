#include "patch/scatter.h"

namespace weightpulse {

void Scatter::add(const StridedSlice& slice, uint8_t* start, const Edit& edit) {
  constexpr size_t kMaxBatch = 1 << 20;
  if (!edit.whole().empty()) slice.write(edit.whole());
  const Changes& changes = edit.changes();
  const size_t count = changes.count();
  const unsigned width = changes.width();
  if (count == 0) return;
  const bool is_dense = slice.memory.is_dense();
  if (slice.device == nullptr && is_dense) {
    changes.write_to(slice.memory.data);
    return;
  }
  changes.positions(lanes_.reset(count));
  if (slice.device == nullptr) {
    for (size_t i = 0; i < count; ++i)
      std::copy_n(&changes.values()[i * width], width,
                  slice.memory.data + slice.locate(lanes_[i], width) * width);
    return;
  }
  if (device_ != slice.device || start_ != start || width_ != width ||
      positions_.size() + count > kMaxBatch)
    flush();
  device_ = slice.device;
  start_ = start;
  width_ = width;
  const int64_t first = (slice.memory.data - start) / width;
  int64_t* positions = positions_.room(count);
  for (size_t i = 0; i < count; ++i)
    positions[i] =
        first + static_cast<int64_t>(is_dense ? lanes_[i] : slice.locate(lanes_[i], width));
  positions_.extend(count);
  values_.append(changes.values());
}

void Scatter::add(const Cell& cell, std::span<const StridedSlice> slices, const Changes& changes) {
  const unsigned width = changes.width();
  changes.positions(lanes_.reset(changes.count()));
  size_t p = 0;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    const uint64_t at = cell.offset + uint64_t{lanes_[i]} * width;
    while (!slices[p].holds(at)) p = (p + 1) % slices.size();
    std::copy_n(&changes.values()[i * width], width, slices[p].address_of(at));
  }
}

void Scatter::add(const Cell& cell, std::span<const StridedSlice> slices, ByteView bytes) {
  for (const StridedSlice& slice : slices) slice.write(slice.take_from(cell, bytes, scratch_));
}

void Scatter::flush() {
  if (!positions_.empty()) device_->scatter(start_, width_, positions_, values_);
  positions_.clear();
  values_.clear();
}

}  // namespace weightpulse
