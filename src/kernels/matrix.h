#pragma once

#include "kernels/quantize.h"

namespace weightpulse::kernels {

/// What quantising makes of a matrix. Each part is itself rows of bytes.
enum class Part : uint8_t {
  kCodes,
  kScales,
  kZeros,
  kBounds,  ///< The Bounds of each block, over the rows that are held.
};

/// Marks the entries of `Matrix::known` that nobody has worked out yet.
inline constexpr Bounds kUnknown = {UINT32_MAX, UINT32_MAX};

constexpr uint32_t units_for(uint64_t count, uint32_t unit) { return (count + unit - 1) / unit; }

/// A matrix to quantise, of which this process holds the rows from `first` to `end`.
struct Matrix {
  Format format;
  uint32_t rows;
  uint32_t columns;
  uint32_t first;
  uint32_t end;
  Number given;  ///< The type of the weights in memory.
  /// If set, the matrix lies column after column, and its columns start this many elements apart.
  uint32_t column_stride = 0;
  const uint8_t* data = nullptr;  ///< The first element of row `first`.
  /// If set, the bounds of the blocks from row `top()` to `bottom()`. Whoever works out an entry
  /// stores it, so that the scales need no second read of the weights. The blocks that other ranks
  /// share are filled in beforehand.
  Bounds* known = nullptr;

  constexpr uint32_t across() const { return units_for(columns, format.width); }
  constexpr bool packs_zeros() const {
    return format.is_packed && format.scaling == Scaling::kRange;
  }
  /// The height of a *band*: the fewest rows that can be quantised without the others.
  constexpr uint32_t band() const { return packs_zeros() ? kZeroRows : format.height; }
  /// The start of the band of row `first`, and the end of the band of the last row that is held.
  constexpr uint32_t top() const { return first - first % band(); }
  constexpr uint32_t bottom() const {
    const uint64_t whole_bands = uint64_t{units_for(end, band())} * band();
    return whole_bands < rows ? whole_bands : rows;
  }
  /// Where `known` has the first block of the row of blocks that holds `row`.
  constexpr size_t block_at(uint32_t row) const {
    return size_t{(row - top()) / format.height} * across();
  }
  constexpr size_t blocks() const { return block_at(bottom() - 1) + across(); }

  /// How many rows of `part` start within the first `count` rows of the matrix.
  constexpr uint32_t rows_of(Part part, uint32_t count) const {
    if (part == Part::kZeros && packs_zeros()) return units_for(uint64_t{count} * format.bits, 32);
    return part == Part::kCodes ? count : units_for(count, format.height);
  }
  constexpr uint32_t row_bytes(Part part) const {
    if (part == Part::kScales) return across() * bytes_of(format.scale);
    if (part == Part::kZeros) return across() * (packs_zeros() ? 4 : 1);
    if (part == Part::kBounds) return across() * sizeof(Bounds);
    if (!format.is_packed) return columns;
    const uint32_t word = format.code == Number::kInteger ? 4 : 1;
    return units_for(uint64_t{columns} * format.bits, 8 * word) * word;
  }
  /// The rows of the matrix that the rows of `part` from `from` to `to` depend on start at
  /// `start_of(part, from)`, and end at `end_of(part, to)`.
  constexpr uint32_t start_of(Part part, uint32_t from) const {
    if (part == Part::kZeros && packs_zeros()) return from / format.bits * kZeroRows;
    return part == Part::kCodes ? from - from % format.height : from * format.height;
  }
  constexpr uint32_t end_of(Part part, uint32_t to) const {
    const uint32_t last = start_of(part, to - 1);
    const uint32_t height = part == Part::kZeros ? band() : format.height;
    return rows - last < height ? rows : last + height;
  }
};

}  // namespace weightpulse::kernels
