#include "codec/changes.h"

#include "kernels/crc.h"

namespace weightpulse {

using kernels::kBlockLanes;
using kernels::kStretch;

void Changes::reset(unsigned width) {
  width_ = width;
  at_.clear();
  values_.clear();
  block_ends_.clear();
}

kernels::Found Changes::open_block(size_t most) {
  return {at_.room(most), values_.room(most * width_)};
}

void Changes::close_block(size_t count) {
  at_.extend(count);
  values_.extend(count * width_);
  block_ends_.push_back(static_cast<uint32_t>(at_.size()));
}

Changes Changes::compact() const {
  Changes copy;
  copy.width_ = width_;
  copy.at_.append(at_);
  copy.values_.append(values_);
  copy.block_ends_ = block_ends_;
  return copy;
}

void Changes::positions(std::span<uint32_t> out) const {
  size_t i = 0;
  uint32_t first_lane = 0;
  for (const size_t end : block_ends_) {
    for (; i < end; ++i) out[i] = first_lane + at_[i];
    first_lane += kBlockLanes;
  }
}

template <typename Visit>
void Changes::for_each_lane(uint8_t* range, Visit visit) const noexcept {
  kernels::with_lane_type(width_, [&](auto lane) {
    constexpr size_t kWidth = sizeof(lane);
    constexpr size_t kBlockBytes = kBlockLanes * kWidth;
    const uint16_t* at = at_.data();
    uint8_t* values = values_.data();
    // Nearly every write misses the cache, so the next block's lines are prefetched meanwhile.
    size_t i = 0;
    for (size_t block = 0; block < block_ends_.size(); ++block) {
      uint8_t* lanes = range + block * kBlockBytes;
      const size_t end = block_ends_[block];
      const size_t next_end = block + 1 < block_ends_.size() ? block_ends_[block + 1] : end;
      const bool is_dense = end - i > kBlockLanes / 2;
      for (; is_dense && i + kStretch <= end; i += kStretch) {
        if (kernels::is_stretch(at + i)) {
          visit(std::array<decltype(lane), kStretch>(), lanes + at[i] * kWidth,
                values + i * kWidth);
          continue;
        }
        for (size_t k = i; k < i + kStretch; ++k)
          visit(lane, lanes + at[k] * kWidth, values + k * kWidth);
      }
      for (size_t ahead = end; i < end; ++i, ++ahead) {
        if (ahead < next_end) __builtin_prefetch(lanes + kBlockBytes + at[ahead] * kWidth, 1, 2);
        visit(lane, lanes + at[i] * kWidth, values + i * kWidth);
      }
    }
  });
}

void Changes::write_to(uint8_t* range) const noexcept {
  for_each_lane(range, [](auto lane, uint8_t* place, const uint8_t* value) {
    store(place, load<decltype(lane)>(value));
  });
}

void Changes::swap_with(uint8_t* range) noexcept {
  for_each_lane(range, [](auto lane, uint8_t* place, uint8_t* value) {
    const auto old = load<decltype(lane)>(place);
    store(place, load<decltype(lane)>(value));
    store(value, old);
  });
}

Edit::Edit(ByteView old, const Changes& changes) {
  if (changes.count() == 0) return;
  if (changes.footprint() <= old.size()) {
    changes_ = changes.compact();
  } else {
    whole_.append(old);
    changes.write_to(whole_.data());
  }
}

Edit Edit::copy() const {
  Edit same;
  same.changes_ = changes_.compact();
  same.whole_.append(whole_);
  return same;
}

void Edit::write_to(uint8_t* cell) const noexcept {
  changes_.write_to(cell);
  std::ranges::copy(whole_, cell);
}

void Edit::swap_with(uint8_t* cell) noexcept {
  changes_.swap_with(cell);
  std::swap_ranges(whole_.begin(), whole_.end(), cell);
}

void Remainders::append(uint64_t next_before, uint64_t next_after, size_t next_size) {
  before = crc::join(before, next_before, next_size);
  after = crc::join(after, next_after, next_size);
}

kernels::Block Blocks::operator[](size_t index) const {
  const ByteView rest = range_.subspan(offset(index));
  const size_t lanes = std::min(kBlockLanes, rest.size() / width_);
  return {rest.data(), lanes};
}

Remainders Comparer::run(ByteView before, CellView after, unsigned width, Changes& changes,
                         const Kernel& kernel) {
  const kernels::LaneKernels& lanes = kernels::active().lanes(width);
  const Blocks blocks(before, width);
  Remainders remainders;
  changes.reset(width);
  for (size_t b = 0; b < blocks.count(); ++b) {
    kernels::Block block = blocks[b];
    const size_t size = block.lanes * width;
    const uint8_t* fresh = after.data + blocks.offset(b);
    if (after.cast != nullptr) {
      if (!cast_) cast_ = std::make_unique_for_overwrite<CastBlock>();
      block.uncast = after.data + 2 * blocks.offset(b);
      after.cast(block.uncast, block.lanes, cast_->bytes);
      fresh = cast_->bytes;
    }
    const kernels::Found found = changes.open_block(block.lanes);
    const kernels::Scanned scanned =
        kernel ? kernel(block, fresh, found) : lanes.compare(block, fresh, found);
    changes.close_block(scanned.count);
    const uint64_t change = lanes.remainder_change(block, found, scanned.count);
    remainders.append(scanned.remainder ^ change, scanned.remainder, size);
  }
  return remainders;
}

}  // namespace weightpulse
