#pragma once

#include "kernels/lanes.h"

/// The arithmetic of quantising, for one block or one weight. A *block* is the weights that share a
/// scale. All is constexpr, so that GPU kernels can use it too.
namespace weightpulse::kernels {

enum class Number : uint8_t { kF32, kBf16, kF16, kE8M0, kE4M3, kE2M1, kInteger };

/// How a block's scale follows from its bounds.
enum class Scaling : uint8_t {
  // These four are the rules of compressed-tensors, which rounds after every operation.
  kLargest,       ///< The largest magnitude over the largest code.
  kRange,         ///< The range over the range of the codes, with a zero point.
  kNearestPower,  ///< MX formats.
  kUnderGlobal,   ///< NVFP4: as kLargest, times the tensor's global scale, in E4M3.
  // These three work in F32.
  kLargestInF32,
  kPowerAbove,  ///< As kLargestInF32, rounded up to a power of two.
  /// As kPowerAbove, but the power is that of the rounded codes. Quantising the result again, as
  /// vLLM does for DeepGEMM, then changes no bit.
  kSettledPower,
};

struct Format {
  Number code;
  Scaling scaling;
  uint8_t bits = 8;        ///< Of one code.
  bool is_packed = false;  ///< Codes lie end to end, and integers are shifted to start at 0.
  uint32_t height = 1;     ///< Of a block.
  uint32_t width = 0;
  Number weights = Number::kBf16;  ///< The weights are rounded to this first.
  Number scale = Number::kBf16;    ///< How scales are stored.
  float global = 1;
};

/// How far a block reaches below zero and above, as the bits of two F32 magnitudes. Magnitudes have
/// the order of their bits, and a NaN is above all others.
struct alignas(8) Bounds {
  uint32_t below = 0;
  uint32_t above = 0;

  constexpr void add(Bounds other) {
    below = other.below > below ? other.below : below;
    above = other.above > above ? other.above : above;
  }
  constexpr void add_weight(uint32_t bits) {
    add(bits >> 31 != 0 ? Bounds{bits & 0x7FFFFFFF, 0} : Bounds{0, bits});
  }
  constexpr uint32_t largest() const { return below > above ? below : above; }
};

/// A weight's code is the nearest to `weight / divisor + zero`.
struct Scale {
  float divisor;  ///< Not finite if the block cannot be quantised.
  float zero;     ///< Adding -0 changes nothing, while adding +0 turns -0 into +0.
  uint32_t stored;
};

constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
constexpr float power_of_two(int exponent) {
  return float_of(exponent == -127 ? 1U << 22 : static_cast<uint32_t>(exponent + 127) << 23);
}
inline constexpr uint32_t kInfinity = 0x7F800000;
constexpr bool is_finite(float value) { return (bits_of(value) & kInfinity) != kInfinity; }
constexpr float clamped(float value, float least, float most) {
  return value < least ? least : value > most ? most : value;
}

constexpr uint32_t bytes_of(Number number) {
  return number == Number::kF32 ? 4 : number <= Number::kF16 ? 2 : 1;
}

/// The F32 bits of an F32, BF16 or F16 value.
constexpr uint32_t widened(uint32_t bits, Number number) {
  if (number != Number::kF16) return number == Number::kF32 ? bits : bits << 16;
  const uint32_t magnitude = bits & 0x7FFF;
  return (bits & 0x8000) << 16 |
         (magnitude >= 0x7C00  ? kInfinity | magnitude << 13
          : magnitude >= 0x400 ? (magnitude << 13) + (112U << 23)
                               : bits_of(static_cast<float>(magnitude) * power_of_two(-24)));
}

/// The reverse of `widened`, which rounds to nearest even.
constexpr uint32_t narrowed(uint32_t bits, Number number) {
  return number == Number::kF32 ? bits : number == Number::kBf16 ? bf16_of(bits) : f16_of(bits);
}

constexpr float rounded(float value, Number number) {
  return float_of(widened(narrowed(bits_of(value), number), number));
}

/// The values that a kind of float can hold.
struct Grid {
  uint32_t fraction_bits;
  float least_normal;
  float largest;
};

constexpr Grid grid_of(Number number) {
  switch (number) {
    case Number::kBf16: return {7, 0x1p-126F, 0x1.FEp127F};
    case Number::kF16: return {10, 0x1p-14F, 65504};
    case Number::kE4M3: return {3, 0x1p-6F, 448};
    case Number::kE2M1: return {1, 1, 6};
    default: return {23, 0x1p-126F, 0x1.FFFFFEp127F};
  }
}

/// The E4M3 or E2M1 code of a magnitude. Adding a power of two that is large enough makes the
/// hardware round to the grid, and leaves the count of grid steps in the sum's low bits.
constexpr uint32_t code_on(Grid grid, float magnitude) {
  const float within = magnitude > grid.largest ? grid.largest : magnitude;
  const uint32_t least = bits_of(grid.least_normal);
  const uint32_t power = bits_of(within) < least ? least : bits_of(within) & kInfinity;
  const uint32_t shift = 23 - grid.fraction_bits;
  const uint32_t large = power + (shift << 23);
  return bits_of(within + float_of(large)) - large + ((power - least) >> shift);
}

/// Adding this rounds a small number to an integer, which the sum has in its low bits.
inline constexpr float kRounder = 0x1.8p23F;

constexpr float least_integer(const Format& format) {
  return -static_cast<float>(1U << (format.bits - 1U));
}

/// Half the range of the codes.
constexpr float reach_of(const Format& format) {
  return format.code == Number::kInteger ? -least_integer(format) - 0.5F
                                         : grid_of(format.code).largest;
}

/// The precision in which a weight is divided by its scale.
constexpr Number quotient_of(const Format& format) {
  const bool is_narrow = format.scaling == Scaling::kNearestPower ||
                         (format.scaling <= Scaling::kRange && format.scale == format.weights);
  return is_narrow ? format.weights : Number::kF32;
}

/// A scale of a float type. A block of zeros gets the type's epsilon, since weights are divided by
/// the scale.
constexpr Scale plain_scale(float scale, float zero, Number number) {
  const float epsilon = power_of_two(-static_cast<int>(grid_of(number).fraction_bits));
  const float divisor = scale == 0 ? epsilon : scale;
  return {divisor, zero, narrowed(bits_of(divisor), number)};
}

constexpr Scale scale_by_range(Bounds bounds, const Format& format) {
  const Number number = format.scale;
  const float below = rounded(float_of(bounds.below), number);
  const float range = rounded(below + rounded(float_of(bounds.above), number), number);
  const float scale = rounded(range / (2 * reach_of(format)), number);
  const float least = least_integer(format);
  if (below == 0) return plain_scale(scale, scale == 0 ? 0 : least, number);
  const float zero = rounded(least + rounded(below / scale, number), number);
  return plain_scale(scale, clamped(zero, least, -least - 1) + kRounder - kRounder, number);
}

constexpr Scale scale_by_nearest_power(uint32_t largest, const Format& format) {
  // From 1.75 times a power of two on, the next power counts as nearest.
  const uint32_t fraction_bits = grid_of(format.weights).fraction_bits;
  const uint32_t raised = narrowed(largest, format.weights) + (1U << (fraction_bits - 2));
  const uint32_t power = widened(raised >> fraction_bits << fraction_bits, format.weights);
  if (power == kInfinity) return {float_of(kInfinity), 0, 0};
  const uint32_t headroom = format.code == Number::kE2M1 ? 2 : 8;
  const uint32_t exponent = power >> 23 > headroom ? (power >> 23) - headroom : 0;
  if (exponent == 0 && format.weights == Number::kF16) return {1, 0, 127};
  return {power_of_two(static_cast<int>(exponent) - 127), 0, exponent};
}

constexpr Scale scale_under_global(float largest, const Format& format) {
  const float wanted = format.global * rounded(largest / reach_of(format), format.weights);
  constexpr uint32_t kEighth = 0x20;
  const uint32_t nearest = code_on(grid_of(Number::kE4M3), wanted);
  const uint32_t code = nearest == 0 ? kEighth : nearest;
  const float scale = code < 8 ? static_cast<float>(code) * power_of_two(-9)
                               : float_of((code << 20) + (120U << 23));
  return {scale / format.global, 0, code};
}

constexpr Scale scale_in_f32(float largest, const Format& format) {
  float scale = plain_scale(largest / reach_of(format), 0, Number::kF32).divisor;
  // A logarithm would round down what lies just above a power.
  if (format.scaling != Scaling::kLargestInF32)
    scale = float_of((bits_of(scale) + 0x7FFFFF) & kInfinity);
  if (format.scaling == Scaling::kSettledPower) {
    // Up to 232 rounds to half the largest code. vLLM takes a block to reach at least 1e-4.
    if (largest <= 232 * scale) scale /= 2;
    if (scale < power_of_two(-22)) scale = power_of_two(-22);
  }
  if (format.scale == Number::kE8M0) return {scale, -0.0F, bits_of(scale) >> 23};
  const float least = grid_of(format.scale).least_normal;
  return plain_scale(rounded(scale < least ? least : scale, format.scale), -0.0F, format.scale);
}

constexpr Scale scale_of(Bounds bounds, const Format& format) {
  if (bounds.largest() >= kInfinity) return {float_of(kInfinity), 0, 0};
  const float largest = float_of(bounds.largest());
  switch (format.scaling) {
    case Scaling::kLargest:
      return plain_scale(rounded(rounded(largest, format.scale) / reach_of(format), format.scale),
                         0, format.scale);
    case Scaling::kRange: return scale_by_range(bounds, format);
    case Scaling::kNearestPower: return scale_by_nearest_power(bounds.largest(), format);
    case Scaling::kUnderGlobal: return scale_under_global(largest, format);
    default: return scale_in_f32(largest, format);
  }
}

/// What a packed format adds to each integer.
constexpr uint32_t integer_shift(const Format& format) {
  return format.is_packed ? 1U << (format.bits - 1U) : 0;
}

constexpr uint8_t integer_code(float value, const Format& format) {
  const float least = least_integer(format);
  return bits_of(clamped(value, least, -least - 1) + kRounder) + integer_shift(format);
}

/// `weight` must already be a value of `format.weights`.
constexpr uint8_t code_of(float weight, const Scale& scale, const Format& format) {
  const Number precision = quotient_of(format);
  const float value = rounded(rounded(weight / scale.divisor, precision) + scale.zero, precision);
  if (format.code == Number::kInteger) return integer_code(value, format);
  return bits_of(value) >> 31 << (format.bits - 1U) |
         code_on(grid_of(format.code), float_of(bits_of(value) & 0x7FFFFFFF));
}

/// Packs eight codes, one in each byte, into `bits` bytes.
constexpr uint64_t packed(uint64_t codes, uint32_t bits) {
  constexpr uint64_t kBytes = 0x00FF00FF00FF00FF;
  constexpr uint64_t kPairs = 0x0000FFFF0000FFFF;
  codes = (codes & kBytes) | (codes & ~kBytes) >> (8 - bits);
  codes = (codes & kPairs) | (codes & ~kPairs) >> (16 - 2 * bits);
  return (codes & 0xFFFFFFFF) | codes >> 32 << (4 * bits);
}

/// Packed zero points run down a column, and this many rows fill whole words.
inline constexpr uint32_t kZeroRows = 32;

/// Word `index` of the packed zero points of up to kZeroRows rows, whose scales lie `stride` apart.
constexpr uint32_t zero_word(const Scale* scales, size_t stride, uint32_t rows, uint32_t index,
                             const Format& format) {
  uint32_t word = 0;
  for (uint32_t row = 32 * index / format.bits; row < rows; ++row) {
    const int at = static_cast<int>(row * format.bits) - static_cast<int>(32 * index);
    if (at >= 32) break;
    const uint32_t code = integer_code(scales[row * stride].zero, format);
    word |= at < 0 ? code >> -at : code << at;
  }
  return word;
}

}  // namespace weightpulse::kernels
