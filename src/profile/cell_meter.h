#pragma once

#include "codec/segment.h"

namespace weightpulse {

inline constexpr unsigned kMaxGap = 32;

/// Whether each element is one unpacked float. Only such dtypes count in the statistics by exponent
/// and by step size.
bool has_float_lanes(DType dtype);

/// What one step did to one cell.
struct CellStep {
  struct Stored {
    Coding coding = Coding::kDense;
    uint32_t size = 0;
  };
  std::array<Stored, 2> stored = {};  ///< The cell's coding and size under each codec.
  Remainders remainders;
  std::array<uint64_t, kMaxGap> changed = {};
  /// Counts of the changed floats by exponent field: `left` by the old value, `entered` by the new.
  kernels::ByteCounts left = {};
  kernels::ByteCounts entered = {};
  std::array<uint64_t, 32> step_sizes = {};
};

/// Measures cells. It keeps scratch memory, so it belongs to one thread.
///
/// A step's *flips* are the positions that it changed, each with the XOR of its old and new bits.
/// An element is as it was k steps ago exactly if the last k flips cancel, so no old copy is
/// needed.
class CellMeter {
 public:
  kernels::ByteCounts count_exponents(ByteView bytes, DType dtype);

  /// `earlier` holds the flips of the steps before, newest first. This step's flips are written to
  /// `flips`.
  CellStep measure(ByteView before, CellView after, DType dtype, std::span<const ByteView> earlier,
                   Buffer<uint8_t>& flips);
  /// What the last `measure` found.
  const Changes& changes() const { return coder_.changes(); }

 private:
  template <typename T>
  void list_flips(ByteView before, Buffer<uint8_t>& flips);
  template <typename T, typename Count>
  void count_changed(size_t elements, std::vector<ByteView> flips, Count count, CellStep& step);

  SegmentCoder coder_;
  Buffer<uint32_t> positions_;
  Buffer<uint8_t> scratch_;
};

}  // namespace weightpulse
