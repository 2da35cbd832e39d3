#pragma once

#include "base/buffer.h"

namespace weightpulse {

/// The most bits that one read or write may take.
inline constexpr unsigned kMaxBits = 56;

/// Packs bits into bytes, lowest bit first, without checks. Each write stores eight bytes.
struct BitCursor {
  uint8_t* next = nullptr;  ///< The byte that is partly written.
  uint64_t pending = 0;     ///< That byte's bits.
  unsigned used = 0;        ///< How many those are.

  /// `value` must fit in `count` bits.
  void put(uint64_t value, unsigned count) {
    pending |= value << used;
    used += count;
    store(next, pending);
    next += used / 8;
    pending >>= used & ~7U;
    used %= 8;
  }
  /// `zeros` zero bits, then a one.
  void put_unary(uint32_t zeros) {
    for (; zeros >= kMaxBits; zeros -= kMaxBits) put(0, kMaxBits);
    put(uint64_t{1} << zeros, zeros + 1);
  }
};

}  // namespace weightpulse
