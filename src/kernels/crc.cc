#include "kernels/crc.h"

#include <array>
#include <bit>

#include "base/buffer.h"
#include "kernels/kernels.h"

namespace weightpulse::crc {
namespace {

/// kSlices[k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto kSlices = [] {
  std::array<std::array<uint64_t, 256>, 8> slices = {};
  for (uint64_t byte = 0; byte < 256; ++byte) {
    uint64_t remainder = byte;
    for (auto& slice : slices) {
      for (int bit = 0; bit < 8; ++bit) remainder = times_x(remainder);
      slice[byte] = remainder;
    }
  }
  return slices;
}();

/// Multiplying by kShifts[k] appends 2^k zero bytes.
constexpr auto kShifts = [] {
  std::array<uint64_t, 64> shifts = {x_to_the(8)};
  for (size_t k = 1; k < shifts.size(); ++k) shifts[k] = multiply(shifts[k - 1], shifts[k - 1]);
  return shifts;
}();

/// `join` mostly appends one block of 16-bit lanes, so that shift has a table, by nibble.
constexpr uint64_t kCommonSize = 2 * kernels::kBlockLanes;
constexpr auto kCommonShift = [] {
  std::array<std::array<uint64_t, 16>, 16> products = {};
  for (uint64_t k = 0; k < 16; ++k) {
    for (uint64_t nibble = 0; nibble < 16; ++nibble) {
      products[k][nibble] = multiply(nibble << (4 * k), kShifts[std::countr_zero(kCommonSize)]);
    }
  }
  return products;
}();

}  // namespace

uint64_t extend(uint64_t remainder, ByteView bytes) noexcept {
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    const uint64_t word = remainder ^ load<uint64_t>(bytes.data());
    remainder = 0;
    for (size_t k = 0; k < 8; ++k) remainder ^= kSlices[7 - k][word >> (8 * k) & 0xFF];
  }
  for (const uint8_t byte : bytes) {
    remainder = remainder >> 8 ^ kSlices[0][(remainder ^ byte) & 0xFF];
  }
  return remainder;
}

uint64_t join(uint64_t first, uint64_t second, uint64_t second_size) noexcept {
  if (second_size == kCommonSize) {
    for (size_t k = 0; k < 16; ++k) second ^= kCommonShift[k][first >> (4 * k) & 15];
    return second;
  }
  for (uint64_t bits = second_size; bits != 0 && first != 0; bits &= bits - 1) {
    first = multiply(first, kShifts[std::countr_zero(bits)]);
  }
  return first ^ second;
}

uint64_t finish(uint64_t remainder, uint64_t size) noexcept {
  return ~join(~uint64_t{0}, remainder, size);
}

uint64_t of(ByteView bytes) { return finish(kernels::active().remainder(bytes), bytes.size()); }

}  // namespace weightpulse::crc
