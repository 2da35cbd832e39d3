#pragma once

#include "block.h"

/// How one of a GPU's threads reads and writes memory: a lane, or a *chunk* of 16 bytes.
namespace weightpulse::gpu {

inline constexpr uint32_t kChunkBytes = 16;

struct alignas(kChunkBytes) Chunk {
  uint32_t words[4];

  template <typename T>
  WEIGHTPULSE_DEVICE T lane(uint32_t i) const {
    return static_cast<T>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  }
};

constexpr uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

template <typename T>
WEIGHTPULSE_DEVICE T* as(const void* address) {
  return static_cast<T*>(const_cast<void*>(address));
}

/// A GPU faults on a load that is not aligned.
WEIGHTPULSE_DEVICE bool is_aligned(const void* address, uint32_t size) {
  return reinterpret_cast<uintptr_t>(address) % size == 0;
}

template <typename T>
WEIGHTPULSE_DEVICE T get(const uint8_t* from) {
  if (is_aligned(from, sizeof(T))) return *as<T>(from);
  T bits = 0;
  for (uint32_t i = 0; i < sizeof(T); ++i) bits |= T{from[i]} << (8 * i);
  return bits;
}

template <typename T>
WEIGHTPULSE_DEVICE void set(uint8_t* to, T bits) {
  if (is_aligned(to, sizeof(T))) {
    *as<T>(to) = bits;
    return;
  }
  for (uint32_t i = 0; i < sizeof(T); ++i) to[i] = bits >> (8 * i);
}

/// Calls `body` with a zero of the lane type that has `width` bytes, up to a limit of 4.
template <typename Body>
WEIGHTPULSE_DEVICE void with_lane(uint32_t width, const Body& body) {
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  return body(uint32_t{});
}

/// Whether byte `at` of the tensor lies in a row of the region.
WEIGHTPULSE_DEVICE bool holds(const Region& region, uint32_t at) {
  return at < region.extent && (region.pitch == region.row || at % region.pitch < region.row);
}

/// The region must hold byte `at`.
WEIGHTPULSE_DEVICE uint8_t* address(const Region& region, uint32_t at) {
  if (region.is_dense) return region.data + at;
  const uint32_t column = at % region.pitch;
  return region.data + at / region.pitch * region.row_stride +
         column / region.element * region.column_stride + column % region.element;
}

/// The chunk from byte `at`, if it lies whole and aligned in memory. Otherwise null.
WEIGHTPULSE_DEVICE Chunk* whole_chunk(const Region& region, uint32_t at) {
  if (at + kChunkBytes > region.extent) return nullptr;
  if (!region.is_dense &&
      (region.column_stride != region.element || at % region.pitch + kChunkBytes > region.row))
    return nullptr;
  const uint8_t* start = address(region, at);
  return is_aligned(start, kChunkBytes) ? as<Chunk>(start) : nullptr;
}

/// Calls `visit` with a zero lane, and the offset of each lane of a chunk that the region holds.
template <typename Visit>
WEIGHTPULSE_DEVICE void each_held_lane(const Region& region, uint32_t at, const Visit& visit) {
  with_lane(region.element, [&](auto zero) {
    WEIGHTPULSE_UNROLL
    for (uint32_t i = 0; i < kChunkBytes; i += sizeof(zero)) {
      if (holds(region, at + i)) visit(zero, i);
    }
  });
}

/// Bytes that the region does not hold are zeros.
WEIGHTPULSE_DEVICE_RARE Chunk get_chunk(const Region& region, uint32_t at) {
  if (const Chunk* whole = whole_chunk(region, at)) return *whole;
  Chunk chunk = {};
  each_held_lane(region, at, [&](auto zero, uint32_t i) {
    chunk.words[i / 4] |= uint32_t{get<decltype(zero)>(address(region, at + i))} << (i % 4 * 8);
  });
  return chunk;
}

WEIGHTPULSE_DEVICE_RARE void set_chunk(const Region& region, uint32_t at, Chunk chunk) {
  if (Chunk* whole = whole_chunk(region, at)) {
    *whole = chunk;
    return;
  }
  each_held_lane(region, at, [&](auto zero, uint32_t i) {
    set(address(region, at + i), chunk.lane<decltype(zero)>(i / sizeof(zero)));
  });
}

WEIGHTPULSE_DEVICE Region dense_region(const uint8_t* data, uint32_t size, uint16_t element) {
  return {as<uint8_t>(data), size, element, size, size, size, element, true};
}

WEIGHTPULSE_DEVICE uint32_t narrow(uint32_t bits, Narrowing narrowing) {
  return narrowing == Narrowing::kToBf16 ? kernels::bf16_of(bits) : kernels::f16_of(bits);
}

/// Rounds the eight F32 values of two chunks.
WEIGHTPULSE_DEVICE Chunk narrow(const Chunk& first, const Chunk& second, Narrowing narrowing) {
  Chunk chunk;
  WEIGHTPULSE_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t* pair = &(i < 2 ? first : second).words[i % 2 * 2];
    chunk.words[i] = narrow(pair[0], narrowing) | narrow(pair[1], narrowing) << 16;
  }
  return chunk;
}

/// As `get_chunk`, where `from` holds F32 values unless `narrowing` is kNone.
WEIGHTPULSE_DEVICE Chunk get_narrowed(const Region& from, uint32_t at, Narrowing narrowing) {
  if (narrowing == Narrowing::kNone) return get_chunk(from, at);
  return narrow(get_chunk(from, 2 * at), get_chunk(from, 2 * at + kChunkBytes), narrowing);
}

/// The parts of a ChangeList.
WEIGHTPULSE_DEVICE uint32_t* ends_of(const ChangeList& list) { return as<uint32_t>(list.data); }
WEIGHTPULSE_DEVICE uint16_t* positions_of(const ChangeList& list) {
  return as<uint16_t>(list.data + list.positions_at());
}
template <typename T>
WEIGHTPULSE_DEVICE T* values_of(const ChangeList& list) {
  return as<T>(list.data + list.values_at());
}

/// The last index below `count` whose `value` is at most `wanted`. The values must rise, and
/// `value(0)` must be at most `wanted`.
template <typename Value>
WEIGHTPULSE_DEVICE uint32_t last_up_to(uint32_t wanted, uint32_t count, const Value& value) {
  uint32_t low = 0;
  while (count > 1) {
    const uint32_t half = count / 2;
    if (value(low + half) <= wanted) low += half;
    count -= half;
  }
  return low;
}

/// The place of the set bit that has `earlier` set bits below it.
WEIGHTPULSE_DEVICE uint32_t select_bit(uint32_t bits, uint32_t earlier) {
  for (; earlier != 0; --earlier) bits &= bits - 1;
  return count_ones(~bits & (bits - 1));
}

}  // namespace weightpulse::gpu
