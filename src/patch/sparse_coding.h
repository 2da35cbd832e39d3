#pragma once

#include "patch/changes.h"
#include "patch/integer_list.h"
#include "patch/plane_coding.h"

namespace weightpulse {

/// Codes changes as the gaps between their positions, then their values.
class SparseCoder {
 public:
  enum class Values {
    kNewBits,
    /// New minus old, for lanes of one byte. Integers move by small steps, and so do the two
    /// halves of a byte of packed 4-bit weights, so only a few differences are common.
    kDifferences,
  };

  /// `changes` must be in rising order.
  void encode(ByteView before, const Changes& changes, DType dtype, Values values, WireWriter& out);
  Remainders decode(WireReader& in, ByteView before, DType dtype, Values values, Changes& changes);

 private:
  ListWriter writer_;
  ListReader reader_;
  PlaneCoder planes_;
  Buffer<uint32_t> positions_;
  Buffer<uint8_t> values_;
};

}  // namespace weightpulse
