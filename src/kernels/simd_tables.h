#pragma once

#include <array>

#include "kernels/crc.h"
#include "kernels/kernels.h"

#define WEIGHTPULSE_UNROLL _Pragma("GCC unroll 16")

/// Constants that every SIMD target shares.
namespace weightpulse::kernels {

inline constexpr size_t kLine = 64;
/// How far ahead of itself a pass over memory prefetches into the L1 cache, in bytes.
inline constexpr size_t kReadAhead = 4096;
/// Changes go through several short loops in batches, so that many are in flight at once.
inline constexpr size_t kBatch = 256;

/// Pairs of factors that move 16 bytes of a CRC's message forward by 128, 112, ... 0 bytes. A
/// carry-less product of reflected values is one power of x too high, so each factor is one power
/// too low.
alignas(16) inline constexpr auto kFoldFactors = [] {
  std::array<uint64_t, 18> factors = {};
  for (size_t i = 0; i < factors.size(); ++i) {
    factors[i] = crc::multiply(crc::x_to_the(64 * (factors.size() - 1 - i)), crc::kInverseOfX);
  }
  return factors;
}();

/// A carry-less product with factor w moves an 8-byte word forward by w words in a CRC's message.
inline const auto& word_factors() {
  static const auto factors = [] {
    constexpr std::array<uint8_t, 8> kZeros = {};
    std::array<uint64_t, kBlockLanes * 4 / 8> powers = {crc::kInverseOfX};
    for (size_t w = 1; w < powers.size(); ++w) powers[w] = crc::extend(powers[w - 1], kZeros);
    return powers;
  }();
  return factors;
}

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
    for (size_t i = 0; i < 16; ++i)
      shuffles[f][i] = static_cast<uint8_t>(i / 8 * 8 + 2 * f + i % 2);
  }
  return shuffles;
}();

/// kSelectInByte[b][r] is the position of the set bit of b that has r set bits below it.
inline constexpr auto kSelectInByte = [] {
  std::array<std::array<uint8_t, 8>, 256> positions = {};
  for (size_t byte = 0; byte < 256; ++byte) {
    size_t ordinal = 0;
    for (uint8_t bit = 0; bit < 8; ++bit) {
      if ((byte >> bit & 1) != 0) positions[byte][ordinal++] = bit;
    }
  }
  return positions;
}();

/// Prefetches a cache line. The line need not be mapped, so the address is not formed as a pointer
/// sum. Level 3 fills every cache level, and level 2 leaves the L1 cache alone. Unless this
/// function is inlined early, GCC finds it to have no effect and drops the call.
template <int Level = 3>
[[gnu::always_inline]] inline void prefetch(const uint8_t* base, size_t offset) noexcept {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     Level);
}

/// Prefetches the next block while a kernel works on this one. Every loop of the kernel asks for a
/// few lines, so that memory stays busy also in the loops that only compute. Of F32 values
/// that will be cast it prefetches the first half, and the cast fetches the rest.
template <bool WithFresh>
class ReadAhead {
 public:
  ReadAhead(Block old, size_t width, const uint8_t* fresh = nullptr) noexcept
      : old_(old.data),
        fresh_(old.uncast != nullptr ? old.uncast + old.lanes * width : fresh),
        offset_(old.lanes * width),
        end_(2 * offset_) {}

  /// Prefetches one more line of the next block, and of what that will be compared with.
  [[gnu::always_inline]] void next_line() noexcept {
    if (offset_ >= end_) return;
    prefetch<2>(old_, offset_);
    if constexpr (WithFresh) prefetch<2>(fresh_, offset_);
    offset_ += kLine;
  }

 private:
  const uint8_t* old_;
  const uint8_t* fresh_;
  size_t offset_;
  size_t end_;
};

}  // namespace weightpulse::kernels
