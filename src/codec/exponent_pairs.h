#pragma once

#include <weightpulse/bytes.h>

#include "base/buffer.h"

/// Nearly all of a tensor's exponents lie within 15 of the largest, so two fit in a byte. That
/// halves the symbols for the entropy coder, which is where an anchor's time goes.
namespace weightpulse {

struct ExponentPairs {
  uint8_t top = 0;
  /// The low nibble of byte i is `top` minus exponent i. The high nibble is the same for exponent i
  /// of the plane's second half.
  Buffer<uint8_t> pairs;
  /// In order, the exponents that did not fit, for which `pairs` says 15.
  Buffer<uint8_t> outliers;

  /// Returns false if the plane is too short, odd in length or too widely spread for pairing.
  bool pack(ByteView plane);
  /// Throws CorruptData.
  void unpack(MutableByteView plane) const;
};

}  // namespace weightpulse
