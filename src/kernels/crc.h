#pragma once

#include <weightpulse/bytes.h>

/// CRC-64/NVME. A *remainder* is the CRC without its initial and final inversions. Remainders are
/// linear, so ranges combine and the effect of a few changes can be computed on its own.
/// Polynomials are bit-reflected: bit 63 is the constant term.
namespace weightpulse::crc {

inline constexpr uint64_t kPolynomial = 0x9A6C9329AC4BC9B5;
inline constexpr uint64_t kOne = uint64_t{1} << 63;
inline constexpr uint64_t kInverseOfX = kPolynomial << 1 | 1;

constexpr uint64_t times_x(uint64_t value) { return value >> 1 ^ (kPolynomial & -(value & 1)); }

constexpr uint64_t multiply(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= b & -(a >> 63);
  return product;
}

constexpr uint64_t x_to_the(uint64_t exponent) {
  uint64_t power = kOne;
  for (uint64_t square = times_x(kOne); exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) power = multiply(power, square);
    square = multiply(square, square);
  }
  return power;
}

/// Continues `remainder` over `bytes`, without SIMD.
uint64_t extend(uint64_t remainder, ByteView bytes) noexcept;

/// The remainder of two consecutive ranges, from the remainder of each.
uint64_t join(uint64_t first, uint64_t second, uint64_t second_size) noexcept;

/// The standard CRC of `size` bytes with this remainder.
uint64_t finish(uint64_t remainder, uint64_t size) noexcept;

/// The standard CRC of `bytes`, computed by the fastest kernel.
uint64_t of(ByteView bytes);

}  // namespace weightpulse::crc
