#pragma once

#include "kernels/matrix.h"

/// What the library asks of a GPU's kernels. A *task* is the work on at most one cell, and one
/// launch takes any number of tasks. Every address in a task is in the GPU's memory.
namespace weightpulse::gpu {

/// Rows of a tensor that lie in strided memory. Every length here is in bytes, and an offset counts
/// bytes of the tensor from the start of the first row.
struct Region {
  uint8_t* data;
  uint64_t row_stride;  ///< Both strides are distances in memory.
  uint64_t column_stride;
  uint32_t row;
  uint32_t pitch;   ///< From one row's start to the next, in the tensor.
  uint32_t extent;  ///< From the first row's start to the last row's end, in the tensor.
  uint16_t element;
  bool is_dense;  ///< The rows lie end to end, both in memory and in the tensor.
};

/// The size of a region's rows together.
constexpr uint32_t held_bytes(const Region& region) {
  return (region.extent - region.row) / region.pitch * region.row + region.row;
}

/// The same memory, with its rows counted as if they lay end to end in the tensor.
constexpr Region without_gaps(Region region) {
  region.extent = held_bytes(region);
  region.pitch = region.row;
  region.is_dense = region.column_stride == region.element &&
                    (region.extent == region.row || region.row_stride == region.row);
  return region;
}

/// The same rows in memory that is laid out as the tensor is, and has the first row at `data`.
constexpr Region laid_out_at(const uint8_t* data, Region region) {
  region.data = const_cast<uint8_t*>(data);
  region.row_stride = region.pitch;
  region.column_stride = region.element;
  region.is_dense = region.pitch == region.row;
  return region;
}

/// New bits for some lanes of a region, in rising order. The layout is that of the host's Changes:
/// lanes are counted within blocks, so a position takes 16 bits.
struct ChangeList {
  static constexpr uint32_t kBlockLanes = 32768;

  uint8_t* data = nullptr;
  uint32_t room = 0;  ///< The most changes that the list can hold.
  uint16_t blocks = 0;
  uint8_t width = 1;  ///< The bytes of one lane.

  /// `data` starts with the number of changes up to the end of each block, in 32 bits.
  constexpr uint32_t positions_at() const { return 4 * blocks; }
  constexpr uint32_t values_at() const { return positions_at() + (room + 1) / 2 * 4; }
  constexpr uint32_t bytes() const { return room == 0 ? 0 : values_at() + room * width; }
};

enum class Narrowing : uint8_t { kNone, kToBf16, kToF16 };

/// Hashes `fresh`, lists the lanes where `fresh` differs from `held`, and derives the remainder of
/// `held` from those changes. The gaps between the rows of `held` count as zeros on both sides.
struct CompareTask {
  Region held;
  /// The tensor's bytes over the extent of `held`, or with `narrowing` their F32 values. If `fresh`
  /// is null, `held` is only hashed.
  const uint8_t* fresh = nullptr;
  ChangeList list = {};  ///< Complete only if `count` is at most `list.room`.
  Narrowing narrowing = Narrowing::kNone;
  uint8_t element_bits = 8;           ///< A power of two.
  bool lists_whole_elements = false;  ///< For elements of two lanes.
  bool only_hashes = false;           ///< `held` gives the extent, and its bytes do not matter.

  uint32_t count = 0;    ///< The lanes that belong in the list.
  uint32_t changed = 0;  ///< The elements that differ.
  uint64_t before = 0;   ///< CRC remainders.
  uint64_t after = 0;
};

/// How the entropy coder sees a change: as a key of 32 bits, and a value as wide as a lane.
enum class Listing : uint8_t {
  kNewBits,      ///< The key is the position; the value is the new bits.
  kDifferences,  ///< The key is the position; the value is new minus old.
  kSteps,        ///< The key is class << kClassShift | ordinal; the value is the step.
};
inline constexpr unsigned kClassShift = 28;

/// Turns the changes to some dense bytes into keys and values, in rising order of position.
struct ListTask {
  const uint8_t* held;
  uint32_t size;
  Listing listing;
  kernels::ClassRule rule;  ///< For kSteps, the kernel chooses its `top`.
  ChangeList list;
  uint32_t* keys;
  uint8_t* values;
};

/// The reverse of a ListTask: applies rising keys and their values to dense bytes.
struct ApplyTask {
  uint8_t* bytes;
  uint32_t size;
  uint32_t count;
  const uint32_t* keys;
  const uint8_t* values;
  Listing listing;
  kernels::ClassRule rule;
  uint8_t width;
  bool has_stray = false;  ///< The kernel sets this if an ordinal has no lane.
};

/// Writes a list of changes.
struct ScatterTask {
  Region to;
  ChangeList list;
};

/// Copies between regions of one extent that have no gaps between their rows. With `narrowing`,
/// `from` is dense and holds F32 values.
struct CopyTask {
  Region from;
  Region to;
  Narrowing narrowing = Narrowing::kNone;
};

/// Writes the rows of one part of a quantised matrix from `from` to `to`, as far as they fall
/// within `size` bytes at `out`.
struct QuantizeTask {
  kernels::Matrix matrix;
  kernels::Part part;
  uint32_t from;
  uint32_t to;
  int64_t shift;  ///< Row 0 of the part would start this many bytes after `out`.
  uint8_t* out = nullptr;
  uint32_t size = 0;
  bool is_unfit = false;  ///< The kernel sets this if some block cannot be quantised.
};

/// As Device::scatter.
struct PutTask {
  uint8_t* data;
  uint32_t width;
  uint32_t count;
  const int64_t* positions;
  const uint8_t* values;
};

}  // namespace weightpulse::gpu
