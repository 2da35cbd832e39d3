// Casts and byte planes. Included by simd.cc once per target.

using U16 = hn::ScalableTag<uint16_t>;
using U32 = hn::ScalableTag<uint32_t>;

HWY_INLINE hn::Vec<U32> constant(uint32_t value) { return hn::Set(U32(), value); }

/// Compares values below 2^31, for which every target has one instruction.
HWY_INLINE hn::Mask<U32> above(hn::Vec<U32> values, uint32_t limit) {
  const hn::RebindToSigned<U32> d;
  return hn::RebindMask(U32(), hn::Gt(hn::BitCast(d, values), hn::BitCast(d, constant(limit))));
}

// Each `round` below turns two vectors of F32 bits into one vector of 16-bit values.
struct ToBf16 {
  static constexpr auto kReference = &Kernels::to_bf16;
  static HWY_INLINE hn::Vec<U16> round(hn::Vec<U32> first, hn::Vec<U32> second) {
    const U16 d;
    const hn::RebindToSigned<U16> with_sign;
    const auto one = hn::Set(d, 1);
    const auto kept = hn::ConcatOdd(d, hn::BitCast(d, second), hn::BitCast(d, first));
    const auto dropped = hn::ConcatEven(d, hn::BitCast(d, second), hn::BitCast(d, first));
    // If `kept` is odd, a tie counts as just over half, so the top bit tells whether to round up.
    const auto up = hn::ShiftRight<15>(hn::SaturatedSub(hn::OrAnd(dropped, kept, one), one));
    const auto magnitude = hn::OrAnd(hn::Min(dropped, one), kept, hn::Set(d, 0x7FFF));
    const auto is_nan = hn::Gt(hn::BitCast(with_sign, magnitude), hn::Set(with_sign, 0x7F80));
    return hn::IfThenElse(hn::RebindMask(d, is_nan), hn::Or(kept, hn::Set(d, 0x40)),
                          hn::Add(kept, up));
  }
};

struct ToF16 {
  static constexpr auto kReference = &Kernels::to_f16;
  static HWY_INLINE hn::Vec<U16> round(hn::Vec<U32> first, hn::Vec<U32> second) {
    return hn::ConcatOdd(U16(), hn::BitCast(U16(), in_upper_half(second)),
                         hn::BitCast(U16(), in_upper_half(first)));
  }

  static HWY_INLINE hn::Vec<U32> in_upper_half(hn::Vec<U32> bits) {
    const auto one = constant(1);
    const auto magnitude = hn::And(bits, constant(0x7FFFFFFF));
    const auto exponent = hn::Min(hn::ShiftRight<23>(magnitude), constant(113));
    // Rebiases a normal result, and leaves the leading one in place for a subnormal one.
    const auto value = hn::Sub(magnitude, hn::ShiftLeft<23>(hn::Sub(exponent, one)));
    const auto shift = hn::Min(hn::Sub(constant(126), exponent), constant(26));
    const auto below_half = constant(0x7FFFFFFF) >> hn::Sub(constant(32), shift);
    const auto rounded = hn::Add(hn::Add(value, below_half), hn::And(value >> shift, one)) >> shift;
    const auto nan = hn::Or(hn::And(hn::ShiftRight<13>(bits), constant(0x3FF)), constant(0x7E00));
    const auto half =
        hn::IfThenElse(above(magnitude, 0x7F800000), nan, hn::Min(rounded, constant(0x7C00)));
    return hn::Or(hn::ShiftLeft<16>(half), hn::Xor(bits, magnitude));
  }
};

template <typename Rounding>
void cast(const uint8_t* from, size_t count, uint8_t* to) noexcept {
  const U16 d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const uint8_t* next = from + 4 * i;
    prefetch(next, 2 * kReadAhead);
    if constexpr (kVectorBytes == kLine) prefetch(next, 2 * kReadAhead + kLine);
    store_vector(Rounding::round(load_vector(U32(), next), load_vector(U32(), next + kVectorBytes)),
                 d, to + 2 * i);
  }
  (reference().*Rounding::kReference)(from + 4 * i, count - i, to + 2 * i);
}

/// Rotates lanes left by one bit (or right), or leaves them as they are.
template <typename T, bool Left>
HWY_INLINE hn::Vec<U8> rotated(hn::Vec<U8> bytes, unsigned rotate) {
  constexpr int kLeft = Left ? 1 : 8 * sizeof(T) - 1;
  const auto lanes = hn::BitCast(hn::ScalableTag<T>(), bytes);
  const auto turned =
      hn::Or(hn::ShiftLeft<kLeft>(lanes), hn::ShiftRight<8 * sizeof(T) - kLeft>(lanes));
  return rotate != 0 ? hn::BitCast(U8(), turned) : bytes;
}

template <typename T>
void split(const uint8_t* lanes, size_t count, unsigned rotate, uint8_t* planes) noexcept {
  constexpr size_t kWidth = sizeof(T);
  size_t i = 0;
  for (; i + kVectorBytes <= count; i += kVectorBytes) {
    hn::Vec<U8> parts[kWidth];
    for (size_t k = 0; k < kWidth; ++k) {
      parts[k] = rotated<T, true>(hn::LoadU(U8(), lanes + i * kWidth + k * kVectorBytes), rotate);
    }
    // Each round separates even bytes from odd ones.
    for (size_t round = 1; round < kWidth; round *= 2) {
      hn::Vec<U8> next[kWidth];
      for (size_t k = 0; k < kWidth / 2; ++k) {
        next[k] = hn::ConcatEven(U8(), parts[2 * k + 1], parts[2 * k]);
        next[k + kWidth / 2] = hn::ConcatOdd(U8(), parts[2 * k + 1], parts[2 * k]);
      }
      for (size_t k = 0; k < kWidth; ++k) parts[k] = next[k];
    }
    for (size_t k = 0; k < kWidth; ++k) hn::StoreU(parts[k], U8(), planes + k * count + i);
  }
  for (; i < count; ++i) {
    const T bits = std::rotl(load<T>(lanes + i * kWidth), static_cast<int>(rotate));
    for (size_t k = 0; k < kWidth; ++k) planes[k * count + i] = bits >> (8 * k);
  }
}

template <typename T>
void join(const uint8_t* const* planes, size_t count, unsigned rotate, uint8_t* lanes) noexcept {
  const hn::ScalableTag<T> d;
  const hn::Rebind<uint8_t, decltype(d)> narrow;
  std::array<const uint8_t*, sizeof(T)> from;
  std::copy_n(planes, sizeof(T), from.begin());
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    auto bits = hn::Zero(d);
    if constexpr (sizeof(T) == 1) {
      bits = hn::LoadU(d, from[0] + i);
    } else {
      for (size_t k = sizeof(T); k-- > 0;) {
        bits = hn::Or(hn::ShiftLeft<8>(bits), hn::PromoteTo(d, hn::LoadU(narrow, from[k] + i)));
      }
    }
    hn::StoreU(rotated<T, false>(hn::BitCast(U8(), bits), rotate), U8(), lanes + i * sizeof(T));
  }
  for (const uint8_t*& plane : from) plane += i;
  reference().lanes(sizeof(T)).join(from.data(), count - i, rotate, lanes + i * sizeof(T));
}
