#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

/// The format's rules for single lanes. All are constexpr, so that GPU kernels can use them too.
namespace weightpulse::kernels {

inline constexpr size_t kClasses = 16;
inline constexpr unsigned kLowestTop = kClasses - 1;

/// Sorts floats into classes: 0 for exponents from `top` up, then one for each exponent below.
struct ClassRule {
  uint8_t exponent_bits;  ///< 4 to 8.
  uint8_t top;            ///< At least 15, and below 2^exponent_bits.
};

template <typename T>
constexpr unsigned exponent_of(T bits, unsigned exponent_bits) {
  return static_cast<T>(bits << 1) >> (8 * sizeof(T) - exponent_bits);
}

template <typename T>
constexpr unsigned class_of(T bits, ClassRule rule) {
  const int below = rule.top - static_cast<int>(exponent_of(bits, rule.exponent_bits));
  constexpr int kLast = kClasses - 1;
  return below < 0 ? 0 : below > kLast ? kLast : below;
}

/// Chooses the class boundaries from a sample of the exponents. The largest weights hardly ever
/// change, so they can share a class, which leaves more classes for the small weights that do
/// change.
template <typename LaneAt>
constexpr ClassRule choose_rule(size_t lanes, unsigned exponent_bits, const LaneAt& lane_at) {
  constexpr size_t kSamples = 64;
  uint8_t exponents[kSamples] = {};
  // An odd stride does not stay in one column of a matrix.
  for (size_t i = 0, count = 0; i < lanes && count < kSamples; i += lanes / kSamples | 1)
    exponents[count++] = exponent_of(lane_at(i), exponent_bits);
  const auto count_from = [&](unsigned least) {
    unsigned count = 0;
    for (const uint8_t exponent : exponents) count += exponent >= least ? 1 : 0;
    return count;
  };
  // The highest exponent that more than a quarter of the nonzero exponents reach.
  const unsigned quarter = count_from(1) / 4;
  unsigned top = 0;
  for (unsigned bit = 128; bit != 0; bit /= 2) top |= count_from(top | bit) > quarter ? bit : 0;
  return {static_cast<uint8_t>(exponent_bits),
          static_cast<uint8_t>(top < kLowestTop ? kLowestTop : top)};
}

/// Maps float bits to integers in numeric order, and back.
template <typename T>
constexpr T ordered(T bits) {
  const auto negative =
      static_cast<T>(static_cast<std::make_signed_t<T>>(bits) >> (8 * sizeof(T) - 1));
  return bits ^ (negative >> 1);
}

/// How many representable values lie from `before` to `after`, wrapping at the lane's width.
template <typename T>
constexpr int32_t step_between(T before, T after) {
  return static_cast<std::make_signed_t<T>>(ordered(after) - ordered(before));
}

template <typename T>
constexpr T take_step(T before, int32_t step) {
  return ordered(static_cast<T>(ordered(before) + static_cast<uint32_t>(step)));
}

constexpr uint32_t shift_rounding_to_even(uint32_t value, unsigned shift) {
  const uint32_t kept = value >> shift;
  const uint32_t dropped = value - (kept << shift);
  const uint32_t half = 1U << (shift - 1);
  return kept + (dropped > half || (dropped == half && kept % 2 == 1) ? 1 : 0);
}

constexpr uint16_t bf16_of(uint32_t bits) {
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
  return shift_rounding_to_even(bits, 16);
}

constexpr uint16_t f16_of(uint32_t bits) {
  const uint32_t sign = bits >> 16 & 0x8000;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const uint32_t exponent = magnitude >> 23;
  const uint32_t fraction = magnitude & 0x7FFFFF;
  if (magnitude > 0x7F800000) return sign | 0x7E00 | fraction >> 13;
  if (exponent > 142) return sign | 0x7C00;
  if (exponent > 112) return sign | shift_rounding_to_even(magnitude - (112U << 23), 13);
  if (exponent > 100) return sign | shift_rounding_to_even(fraction | 0x800000, 126 - exponent);
  return sign;
}

/// Calls `body` with a zero of the lane type that has `width` bytes.
template <typename Body>
constexpr decltype(auto) with_lane_type(unsigned width, Body body) {
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  return body(uint32_t{});
}

}  // namespace weightpulse::kernels
