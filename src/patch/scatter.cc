#include "patch/scatter.h"

namespace weightpulse {

void Scatter::add(const Panel& panel, uint8_t* start, const Edit& edit) {
  constexpr size_t kMaxBatch = 1 << 20;
  if (!edit.whole().empty()) panel.write(edit.whole());
  const Changes& changes = edit.changes();
  const size_t count = changes.count();
  const unsigned width = changes.width();
  if (count == 0) return;
  const bool is_dense = panel.memory.is_dense();
  if (panel.device == nullptr && is_dense) {
    changes.write_to(panel.memory.data);
    return;
  }
  changes.positions(lanes_.reset(count));
  if (panel.device == nullptr) {
    for (size_t i = 0; i < count; ++i)
      std::copy_n(&changes.values()[i * width], width,
                  panel.memory.data + panel.locate(lanes_[i], width) * width);
    return;
  }
  if (device_ != panel.device || start_ != start || width_ != width ||
      positions_.size() + count > kMaxBatch)
    flush();
  device_ = panel.device;
  start_ = start;
  width_ = width;
  const int64_t first = (panel.memory.data - start) / width;
  int64_t* positions = positions_.room(count);
  for (size_t i = 0; i < count; ++i)
    positions[i] =
        first + static_cast<int64_t>(is_dense ? lanes_[i] : panel.locate(lanes_[i], width));
  positions_.extend(count);
  values_.append(changes.values());
}

void Scatter::add(const Cell& cell, std::span<const Panel> panels, const Changes& changes) {
  const unsigned width = changes.width();
  changes.positions(lanes_.reset(changes.count()));
  size_t p = 0;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    const uint64_t at = cell.offset + uint64_t{lanes_[i]} * width;
    while (!panels[p].holds(at)) p = (p + 1) % panels.size();
    std::copy_n(&changes.values()[i * width], width, panels[p].address_of(at));
  }
}

void Scatter::add(const Cell& cell, std::span<const Panel> panels, ByteView bytes) {
  for (const Panel& panel : panels) panel.write(panel.take_from(cell, bytes, scratch_));
}

void Scatter::flush() {
  if (!positions_.empty()) device_->scatter(start_, width_, positions_, values_);
  positions_.clear();
  values_.clear();
}

}  // namespace weightpulse
