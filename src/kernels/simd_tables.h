#pragma once

#include <array>

#include "kernels/crc.h"
#include "kernels/kernels.h"

#define WEIGHTPULSE_UNROLL _Pragma("GCC unroll 16")

/// Constants that every SIMD target shares.
namespace weightpulse::kernels {

inline constexpr size_t kLine = 64;
/// How far ahead of itself a plain pass over memory prefetches, in bytes.
inline constexpr size_t kReadAhead = 4096;
/// The first changes of a block each prefetch a line, which covers what the scan left.
inline constexpr size_t kFetchingChanges = 256;

/// Multiplying by kRowFactors[r] moves a value 64 * r bytes later in a CRC's message.
inline constexpr auto kRowFactors = [] {
  std::array<uint64_t, kBlockLanes * 4 / 64> factors = {crc::kInverseOfX};
  const uint64_t row = crc::x_to_the(512);
  for (size_t r = 1; r < factors.size(); ++r) factors[r] = crc::multiply(factors[r - 1], row);
  return factors;
}();

/// XOR with kClassFlips[c][b] sets the bits of plane b that agree with class c.
inline constexpr auto kClassFlips = [] {
  std::array<std::array<uint64_t, 4>, kClasses> flips = {};
  for (size_t c = 0; c < kClasses; ++c) {
    for (size_t b = 0; b < 4; ++b) flips[c][b] = (c >> b & 1) - 1;
  }
  return flips;
}();

/// Byte shuffles that copy 16-bit field f of each 64-bit lane over the whole lane.
alignas(16) inline constexpr auto kSpreadField = [] {
  std::array<std::array<uint8_t, 16>, 4> shuffles = {};
  for (size_t f = 0; f < 4; ++f) {
    for (size_t i = 0; i < 16; ++i) shuffles[f][i] = static_cast<uint8_t>(i / 8 * 8 + 2 * f + i % 2);
  }
  return shuffles;
}();

/// kSelectInByte[b][r] is the position of the set bit of b that has r set bits below it.
inline constexpr auto kSelectInByte = [] {
  std::array<std::array<uint8_t, 8>, 256> positions = {};
  for (size_t byte = 0; byte < 256; ++byte) {
    size_t rank = 0;
    for (uint8_t bit = 0; bit < 8; ++bit) {
      if ((byte >> bit & 1) != 0) positions[byte][rank++] = bit;
    }
  }
  return positions;
}();

/// Asks for a line, which need not be mapped, so the address is not formed as a pointer sum.
inline void prefetch(const uint8_t* base, size_t offset) noexcept {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

}  // namespace weightpulse::kernels
