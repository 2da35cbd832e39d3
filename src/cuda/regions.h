#pragma once

#include "gpu/backend.h"
#include "kernels/crc.h"

/// How one of a GPU's threads reads, writes and hashes bytes: in chunks of up to 8, as integers.
/// Here and in the passes, `constexpr` is what lets a function run on a GPU or on the host.
namespace weightpulse::gpu {

inline constexpr uint32_t kChunkBytes = 8;

constexpr uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

template <typename T>
constexpr T* as(const void* address) {
  return static_cast<T*>(const_cast<void*>(address));
}

// A GPU faults on a load that is not aligned, and takes memcpy a byte at a time.
#define WEIGHTPULSE_IS_ALIGNED(address, size) (__builtin_bit_cast(uintptr_t, address) % (size) == 0)

constexpr uint64_t get(const uint8_t* from, uint32_t size) {
  if (size == 8 && WEIGHTPULSE_IS_ALIGNED(from, 8)) return *as<uint64_t>(from);
  if (size == 4 && WEIGHTPULSE_IS_ALIGNED(from, 4)) return *as<uint32_t>(from);
  if (size == 2 && WEIGHTPULSE_IS_ALIGNED(from, 2)) return *as<uint16_t>(from);
  uint64_t bits = 0;
  for (uint32_t i = 0; i < size; ++i) bits |= uint64_t{from[i]} << (8 * i);
  return bits;
}

constexpr void set(uint8_t* to, uint32_t size, uint64_t bits) {
  if (size == 8 && WEIGHTPULSE_IS_ALIGNED(to, 8)) {
    *as<uint64_t>(to) = bits;
  } else if (size == 4 && WEIGHTPULSE_IS_ALIGNED(to, 4)) {
    *as<uint32_t>(to) = bits;
  } else if (size == 2 && WEIGHTPULSE_IS_ALIGNED(to, 2)) {
    *as<uint16_t>(to) = bits;
  } else {
    for (uint32_t i = 0; i < size; ++i) to[i] = bits >> (8 * i);
  }
}

#undef WEIGHTPULSE_IS_ALIGNED

constexpr uint8_t* address(const Region& region, uint32_t at) {
  at += region.skip;
  if (region.is_dense) return region.data + at;
  const uint32_t column = at % region.row;
  return region.data + at / region.row * region.row_stride +
         column / region.element * region.column_stride + column % region.element;
}

constexpr bool is_in_a_row(const Region& region, uint32_t at, uint32_t size) {
  return region.is_dense || (region.column_stride == region.element &&
                             (region.skip + at) % region.row + size <= region.row);
}

constexpr uint64_t get(const Region& region, uint32_t at, uint32_t size) {
  if (is_in_a_row(region, at, size)) return get(address(region, at), size);
  uint64_t bits = 0;
  for (uint32_t i = 0; i < size; ++i) bits |= uint64_t{*address(region, at + i)} << (8 * i);
  return bits;
}

constexpr void set(const Region& region, uint32_t at, uint32_t size, uint64_t bits) {
  if (is_in_a_row(region, at, size)) {
    set(address(region, at), size, bits);
    return;
  }
  for (uint32_t i = 0; i < size; ++i) *address(region, at + i) = bits >> (8 * i);
}

/// The new bytes, cast on the way.
constexpr uint64_t get_fresh(const Task& task, uint32_t at, uint32_t size) {
  if (task.narrowing == Narrowing::kNone) return get(task.fresh + at, size);
  uint64_t bits = 0;
  for (uint32_t i = 0; i < size; i += 2) {
    const auto wide = static_cast<uint32_t>(get(task.fresh + 2 * (at + i), 4));
    const bool is_bf16 = task.narrowing == Narrowing::kToBf16;
    bits |= uint64_t{is_bf16 ? kernels::bf16_of(wide) : kernels::f16_of(wide)} << (8 * i);
  }
  return bits;
}

/// How many bytes from `at` on lie side by side in the tensor, at most `most`.
constexpr uint32_t run_from(const Region& region, uint32_t at, uint32_t most) {
  if (region.pitch == region.row) return most;
  return smaller(most, region.row - (region.skip + at) % region.row);
}

/// How much of the region's extent follows its byte `at`.
constexpr uint32_t bytes_after(const Region& region, uint32_t at) {
  at += region.skip;
  if (region.pitch != region.row) at = at / region.row * region.pitch + at % region.row;
  return region.extent - at - 1;
}

struct CrcTables {
  static constexpr uint32_t kNear = 512;
  static constexpr uint32_t kFar = 4096;

  /// The remainder of a chunk that has just this nibble. Each row fills one cache line, so threads
  /// that look up different values do not wait for each other.
  uint64_t nibbles[16][16];
  /// Multiplying by these appends that many zeros, or kNear times as many.
  uint64_t near[kNear];
  uint64_t far[kFar];

  void compute() {
    for (uint64_t k = 0; k < 16; ++k) {
      for (uint64_t nibble = 0; nibble < 16; ++nibble)
        nibbles[k][nibble] = crc::multiply(nibble << (4 * k), crc::x_to_the(64));
    }
    for (uint64_t i = 0; i < kNear; ++i) near[i] = crc::x_to_the(8 * i);
    far[0] = crc::kOne;
    const uint64_t stride = crc::x_to_the(8 * kNear);
    for (uint64_t i = 1; i < kFar; ++i) far[i] = crc::multiply(far[i - 1], stride);
  }

  constexpr uint64_t extend(uint64_t remainder, uint64_t chunk, uint32_t size) const {
    chunk ^= remainder;
    remainder = size == kChunkBytes ? 0 : chunk >> (8 * size);
    chunk <<= 8 * (kChunkBytes - size);
    for (uint32_t k = 0; k < 16; ++k) remainder ^= nibbles[k][chunk >> (4 * k) & 15];
    return remainder;
  }

  constexpr uint64_t append_zeros(uint64_t remainder, uint32_t count) const {
    return crc::multiply(far[count / kNear], crc::multiply(near[count % kNear], remainder));
  }
};

}  // namespace weightpulse::gpu
