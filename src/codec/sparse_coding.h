#pragma once

#include "codec/changes.h"
#include "codec/integer_list.h"
#include "codec/plane_coding.h"

namespace weightpulse {

/// Codes changes as the gaps between their positions, then their values.
class SparseCoder {
 public:
  enum class Values {
    /// Both lanes of a 64-bit element are listed, so that writing the element needs no old bytes.
    kNewBits,
    /// New minus old, for lanes of one byte. Integers move by small steps, and so do the two
    /// halves of a byte of packed 4-bit weights, so only a few differences are common.
    kDifferences,
  };

  /// `changes` must be in rising order.
  void encode(ByteView before, const Changes& changes, DType dtype, Values values, WireWriter& out);
  Remainders decode(WireReader& in, ByteView before, DType dtype, Values values, Changes& changes);

  struct Lanes {
    std::span<const uint32_t> positions;
    ByteView values;
  };
  void write(Lanes lanes, DType dtype, WireWriter& out);
  /// Reads the positions and values for a range of `size` bytes, without needing the old bytes.
  Lanes read(WireReader& in, size_t size, DType dtype);

 private:
  Lanes complete_elements(Lanes lanes, ByteView before);

  ListWriter writer_;
  ListReader reader_;
  PlaneCoder planes_;
  Buffer<uint32_t> positions_;
  Buffer<uint32_t> paired_;
  Buffer<uint8_t> values_;
};

}  // namespace weightpulse
