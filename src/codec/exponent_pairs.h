#pragma once

#include <weightpulse/bytes.h>

#include "base/buffer.h"

/// Nearly all of a tensor's exponents lie within 15 of the largest, so two fit in a byte. That
/// halves the symbols for the entropy coder, which is where an anchor's time goes.
namespace weightpulse {

struct ExponentPairs {
  uint8_t top = 0;
  /// Byte i holds `top` minus exponent i, and above it the same for the second half of the plane.
  Buffer<uint8_t> pairs;
  /// In order, the exponents that did not fit, for which `pairs` says 15.
  Buffer<uint8_t> outliers;

  /// Returns false if the plane is too short, odd in length or widely spread to gain from it.
  bool pack(ByteView plane);
  /// Throws CorruptData.
  void unpack(MutableByteView plane) const;
};

}  // namespace weightpulse
