#pragma once

#include <vector>

#include "base/buffer.h"
#include "kernels/kernels.h"
#include "tensor/source.h"

namespace weightpulse {

/// New bits for some lanes of a byte range, listed block by block.
class Changes {
 public:
  /// Empties the list, for a range whose lanes have `width` bytes.
  void reset(unsigned width);
  /// Room for up to `most` changes of the next block.
  kernels::Found open_block(size_t most);
  void close_block(size_t count);

  unsigned width() const { return width_; }
  size_t count() const { return at_.size(); }
  ByteView values() const { return values_; }
  /// The memory that a `compact` copy takes.
  size_t footprint() const { return count() * (sizeof(uint16_t) + width_); }
  Changes compact() const;

  /// Each change's lane, counted from the start of the range.
  void positions(std::span<uint32_t> out) const;
  void write_to(uint8_t* range) const noexcept;
  /// Writes the new bits and keeps the old ones, so that a second call undoes the first.
  void swap_with(uint8_t* range) noexcept;

 private:
  template <typename Visit>
  void for_each_lane(uint8_t* range, Visit visit) const noexcept;

  unsigned width_ = 1;
  Buffer<uint16_t> at_;
  Buffer<uint8_t> values_;
  std::vector<uint32_t> block_ends_;
};

/// What to write over one cell: a list of changes, or all the new bytes if that is smaller.
class Edit {
 public:
  Edit() = default;
  /// `changes` apply to `old`.
  Edit(ByteView old, const Changes& changes);
  explicit Edit(ByteView whole) : whole_(whole) {}
  explicit Edit(const Changes& changes) : changes_(changes.compact()) {}

  bool empty() const { return changes_.count() == 0 && whole_.empty(); }
  const Changes& changes() const { return changes_; }
  ByteView whole() const { return whole_; }
  size_t footprint() const { return changes_.footprint() + whole_.size(); }
  Edit copy() const;
  void write_to(uint8_t* cell) const noexcept;
  /// As Changes::swap_with.
  void swap_with(uint8_t* cell) noexcept;

 private:
  Changes changes_;
  Buffer<uint8_t> whole_;
};

/// Changes as the keys and values that GPU kernels produce and consume; see gpu::Listing.
struct Listed {
  kernels::ClassRule rule;  ///< Only for steps.
  std::span<const uint32_t> keys;
  ByteView values;
};

/// The CRC remainders of a range, before and after its changes.
struct Remainders {
  uint64_t before = 0;
  uint64_t after = 0;

  void append(uint64_t next_before, uint64_t next_after, size_t next_size);
};

/// The blocks of `range`.
class Blocks {
 public:
  Blocks(ByteView range, unsigned width) : range_(range), width_(width) {}

  size_t count() const { return divide_up(range_.size(), kernels::kBlockLanes * width_); }
  size_t offset(size_t index) const { return index * kernels::kBlockLanes * width_; }
  kernels::Block operator[](size_t index) const;

 private:
  ByteView range_;
  unsigned width_;
};

/// Walks the old and new bytes of a range side by side. A cast is done a block at a time,
/// so its result never leaves the cache.
class Comparer {
 public:
  using Kernel =
      std::function<kernels::Scanned(kernels::Block, const uint8_t* fresh, kernels::Found)>;

  /// Lists what differs in `changes`. `kernel` is `compare` unless another is given.
  /// Only the new bytes are hashed; the old remainder follows from the changes. A change that was
  /// missed, or made while comparing, therefore shows as a wrong base and never as wrong weights.
  Remainders run(ByteView before, CellView after, unsigned width, Changes& changes,
                 const Kernel& kernel = {});

 private:
  struct alignas(64) CastBlock {
    uint8_t bytes[kernels::kBlockLanes * sizeof(uint16_t)];
  };
  std::unique_ptr<CastBlock> cast_;
};

}  // namespace weightpulse
