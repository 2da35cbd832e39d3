#pragma once

#include <weightpulse/bytes.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string_view>

#include "kernels/bit_cursor.h"
#include "kernels/quantize.h"

/// The hot loops. Each works on *lanes*: unsigned integers of 1, 2 or 4 bytes at any alignment.
/// Kernels neither allocate nor throw, and every target gives the same result as the reference.
namespace weightpulse::kernels {

/// The lanes in a block. A block stays in cache while in use, and positions within it fit 15 bits.
inline constexpr size_t kBlockLanes = 32768;

/// Up to kBlockLanes lanes.
struct Block {
  const uint8_t* data;
  size_t lanes;
  /// When comparing with lanes that were cast: their F32 values. Only a hint for prefetching.
  const uint8_t* uncast = nullptr;
};

/// Rounds `count` F32 values to 16 bits each.
using CastKernel = void (*)(const uint8_t* from, size_t count, uint8_t* to) noexcept;

/// Changed lanes of one block: their positions, and their new bits side by side.
struct Found {
  uint16_t* at;
  uint8_t* values;
};

/// Where most lanes change, a *stretch* of this many consecutive lanes is moved in one go.
inline constexpr size_t kStretch = 16;

/// Whether the next kStretch positions follow each other.
inline bool is_stretch(const uint16_t* at) {
  uint16_t astray = 0;
  for (uint16_t i = 0; i < uint16_t{kStretch}; ++i) astray |= at[i] - i - at[0];
  return astray == 0;
}

struct Scanned {
  size_t count;        ///< Changes written to `Found`.
  uint64_t remainder;  ///< Of the new block when comparing, and of the old one when locating.
};

/// A cursor in the list of one class's changes. An ordinal counts the class's earlier members.
struct ClassCursor {
  uint32_t* ordinal;
  int32_t* step;
  uint32_t members;  ///< Members of the class seen so far. A short block must come last.
};
using ClassCursors = std::array<ClassCursor, kClasses>;

/// The sentinel: each list of ordinals that `locate` reads ends in kStretch copies of this value.
inline constexpr uint32_t kNoOrdinal = UINT32_MAX;
/// The count that `locate` reports for an ordinal beyond the last lane.
inline constexpr size_t kOutOfRange = SIZE_MAX;

/// Scratch for finding a lane from its ordinal and back. A word is 64 lanes.
struct alignas(64) ClassIndex {
  static constexpr size_t kWords = kBlockLanes / 64;
  /// Plane b holds bit b of each lane's class. Word w is stored at w % 4 * (kWords / 4) + w / 4.
  struct {
    uint64_t words[kWords];
    uint64_t padding[8];  ///< Keeps the planes out of each other's cache sets.
  } planes[4];
  /// How many members each class has before each word, and in the whole block.
  uint16_t before_word[kClasses * kWords];
  uint32_t members[kClasses];
};

struct LaneKernels {
  /// Finds the lanes of `fresh` that differ from `old`, in rising order.
  Scanned (*compare)(Block old, const uint8_t* fresh, Found found) noexcept;
  /// As `compare`, and appends each change's ordinal and step to its class.
  Scanned (*compare_by_class)(Block old, const uint8_t* fresh, Found found, ClassRule rule,
                              ClassCursors& classes, ClassIndex& index) noexcept;
  /// Consumes the rising ordinals that fall in the block, and finds those changes, class by class.
  Scanned (*locate)(Block old, Found found, ClassRule rule, ClassCursors& classes,
                    ClassIndex& index) noexcept;
  /// Variants of `compare_by_class` and `locate` for blocks in which most lanes change. Each list
  /// needs room for a whole block. Changes are found in rising order.
  decltype(compare_by_class) compare_dense;
  decltype(locate) locate_dense;
  /// The value to XOR into the block's remainder for `count` changes at distinct positions.
  uint64_t (*remainder_change)(Block old, Found found, size_t count) noexcept;
  /// Rotates each lane left by `rotate` bits (0 or 1) and puts byte k of it in plane k.
  void (*split)(const uint8_t* lanes, size_t count, unsigned rotate, uint8_t* planes) noexcept;
  /// The inverse of `split`, from planes that may lie anywhere.
  void (*join)(const uint8_t* const* planes, size_t count, unsigned rotate,
               uint8_t* lanes) noexcept;
};

/// Rows of weights in the type `Format::weights`, which lie in one row of blocks from its left
/// edge.
struct Tile {
  const uint8_t* data;
  size_t stride;  ///< In bytes.
  size_t rows;
  size_t columns;
  size_t ahead = 0;  ///< Rounding a weight prefetches the memory that lies this many bytes on.
};

inline float load_weight(const uint8_t* row, size_t column, Number number) noexcept {
  uint32_t bits = 0;
  std::memcpy(&bits, row + column * bytes_of(number), bytes_of(number));
  return float_of(widened(bits, number));
}

using ByteCounts = std::array<uint64_t, 256>;

/// A set of byte values, laid out for look-ups by nibble.
struct ByteSet {
  alignas(16) std::array<uint8_t, 32> rows = {};

  void add(uint8_t value) { rows[value / 128 * 16 + value % 16] |= 1 << value / 16 % 8; }
  bool has(uint8_t value) const {
    return (rows[value / 128 * 16 + value % 16] >> value / 16 % 8 & 1) != 0;
  }
};

/// The nibble of an exponent that lies too far below the largest.
inline constexpr uint8_t kOutlier = 15;
struct Paired {
  uint8_t top;  ///< The largest exponent.
  size_t outliers;
};

/// For each byte value, its Huffman code, with the code's length from bit kLengthShift up.
using Codes = std::array<uint16_t, 256>;
inline constexpr unsigned kLengthShift = 12;
inline constexpr unsigned kCodeMask = (1 << kLengthShift) - 1;
inline constexpr unsigned kShortestCode = 2;

struct Kernels {
  std::string_view name;
  /// The CRC remainder.
  uint64_t (*remainder)(ByteView bytes) noexcept;
  CastKernel to_bf16;
  CastKernel to_f16;
  /// Adds each byte to the count of its value. Fastest where values lie close, as exponents do.
  void (*count_bytes)(ByteView bytes, ByteCounts& counts) noexcept;
  /// Adds each byte's value to the set. Fastest if the set has most of them already.
  void (*find_values)(ByteView bytes, ByteSet& set) noexcept;
  /// Packs an even number of exponents; see ExponentPairs. `outliers` needs room for them all.
  Paired (*pair_exponents)(ByteView plane, uint8_t* pairs, uint8_t* outliers) noexcept;
  /// Appends the symbols' codes, from the last to the first. May store 64 bytes past their end.
  BitCursor (*pack_codes)(ByteView symbols, const Codes& codes, BitCursor out) noexcept;
  /// Finds the bounds of each block of a tile.
  void (*bound)(const Tile& tile, const Format& format, Bounds* bounds) noexcept;
  /// Returns whether every block can be quantised.
  bool (*scale)(std::span<const Bounds> bounds, const Format& format, Scale* scales) noexcept;
  /// Writes a byte for each weight's code, in rows that start `pitch` bytes apart.
  void (*round)(const Tile& tile, const Format& format, const Scale* scales, uint8_t* codes,
                size_t pitch) noexcept;
  std::array<LaneKernels, 3> by_width;

  const LaneKernels& lanes(unsigned width) const { return by_width[width / 2]; }
};

/// Plain loops that define the right answers.
const Kernels& reference();
/// Every target that this CPU runs: the fastest first, and the reference last.
const std::vector<Kernels>& available();
/// The fastest target, or the one that WEIGHTPULSE_SIMD names.
const Kernels& active();

}  // namespace weightpulse::kernels
