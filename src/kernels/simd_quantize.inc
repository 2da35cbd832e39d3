// Quantising. Included by simd.cc once per target.

using F32 = hn::ScalableTag<float>;

/// As signed integers, the largest float is the largest positive one. As unsigned integers, it is
/// the negative one that lies farthest from zero.
template <typename D>
HWY_INLINE void bound_blocks(D d, const Tile& tile, const Format& format, Bounds* bounds) {
  using T = hn::TFromD<D>;
  const hn::RebindToSigned<D> with_sign;
  constexpr T kSign = T{1} << (8 * sizeof(T) - 1);
  for (size_t left = 0; left < tile.columns; left += format.width) {
    const size_t width = std::min<size_t>(format.width, tile.columns - left);
    const size_t whole = width - width % hn::Lanes(d);
    auto below = hn::Set(d, kSign);
    auto above = hn::Zero(with_sign);
    Bounds rest;
    for (size_t row = 0; row < tile.rows; ++row) {
      const uint8_t* from = tile.data + row * tile.stride + left * sizeof(T);
      for (size_t i = 0; i < whole; i += hn::Lanes(d)) {
        const auto bits = load_vector(d, from + i * sizeof(T));
        below = hn::Max(below, bits);
        above = hn::Max(above, hn::BitCast(with_sign, bits));
      }
      for (size_t i = whole; i < width; ++i)
        rest.add_weight(widened(load<T>(from + i * sizeof(T)), format.weights));
    }
    rest.add_weight(widened(hn::GetLane(hn::MaxOfLanes(d, below)), format.weights));
    rest.add_weight(widened(hn::GetLane(hn::MaxOfLanes(with_sign, above)), format.weights));
    *bounds++ = rest;
  }
}

template <typename T>
HWY_INLINE void bound_lanes(const Tile& tile, const Format& format, Bounds* bounds) {
  // A small block would spend most of its time on reducing a wide vector.
  if (tile.rows * format.width * sizeof(T) < 4 * kVectorBytes)
    return bound_blocks(hn::Full128<T>(), tile, format, bounds);
  bound_blocks(hn::ScalableTag<T>(), tile, format, bounds);
}

void bound(const Tile& tile, const Format& format, Bounds* bounds) noexcept {
  if (format.weights == Number::kF32) return bound_lanes<uint32_t>(tile, format, bounds);
  bound_lanes<uint16_t>(tile, format, bounds);
}

/// With the rule and the types fixed, little is left of `scale_of`.
template <Scaling Rule, Number Weights>
bool scale_as(std::span<const Bounds> bounds, Format format, Scale* scales) {
  format.scaling = Rule;
  format.weights = Weights;
  if (Rule <= Scaling::kRange) format.scale = Weights;
  bool is_fit = true;
  for (size_t i = 0; i < bounds.size(); ++i) {
    scales[i] = scale_of(bounds[i], format);
    is_fit &= is_finite(scales[i].divisor);
  }
  return is_fit;
}

/// Only small blocks have enough scales to matter, and those are nearly always of BF16 weights.
[[gnu::flatten]] bool scale(std::span<const Bounds> bounds, const Format& format,
                            Scale* scales) noexcept {
  constexpr Number kUsual = Number::kBf16;
  const bool is_usual =
      format.weights == kUsual && (format.scale == kUsual || format.scale > Number::kF16);
  if (is_usual && format.scaling == Scaling::kLargest)
    return scale_as<Scaling::kLargest, kUsual>(bounds, format, scales);
  if (is_usual && format.scaling == Scaling::kRange)
    return scale_as<Scaling::kRange, kUsual>(bounds, format, scales);
  if (is_usual && format.scaling == Scaling::kNearestPower)
    return scale_as<Scaling::kNearestPower, kUsual>(bounds, format, scales);
  if (is_usual && format.scaling == Scaling::kUnderGlobal)
    return scale_as<Scaling::kUnderGlobal, kUsual>(bounds, format, scales);
  return reference().scale(bounds, format, scales);
}

HWY_INLINE hn::Vec<U32> as_bits(hn::Vec<F32> values) { return hn::BitCast(U32(), values); }
HWY_INLINE hn::Vec<F32> as_floats(hn::Vec<U32> bits) { return hn::BitCast(F32(), bits); }

template <Number Weights>
HWY_INLINE hn::Vec<F32> load_floats(const uint8_t* from) {
  if constexpr (Weights == Number::kF32) {
    return load_vector(F32(), from);
  } else if constexpr (Weights == Number::kBf16) {
    const hn::Rebind<uint16_t, U32> d;
    return as_floats(hn::ShiftLeft<16>(hn::PromoteTo(U32(), load_vector(d, from))));
  } else {
    return hn::PromoteTo(F32(), load_vector(hn::Rebind<hwy::float16_t, F32>(), from));
  }
}

/// The power of two at which each magnitude's stretch of the grid starts.
template <Number Of>
HWY_INLINE hn::Vec<U32> power_on(hn::Vec<F32> magnitudes) {
  const auto normal = hn::Max(magnitudes, hn::Set(F32(), grid_of(Of).least_normal));
  return hn::And(as_bits(normal), constant(kInfinity));
}

/// As `rounded`, for values that are far from overflowing.
template <Number To>
HWY_INLINE hn::Vec<F32> rounded_to(hn::Vec<F32> values) {
  if constexpr (To == Number::kF32) {
    return values;
  } else {
    constexpr uint32_t kShift = 23 - grid_of(To).fraction_bits;
    const auto magnitudes = hn::Abs(values);
    const auto large = as_floats(hn::Add(power_on<To>(magnitudes), constant(kShift << 23)));
    return hn::CopySignToAbs(hn::Sub(hn::Add(magnitudes, large), large), values);
  }
}

/// As `code_on`, with the sign.
template <Number Code>
HWY_INLINE hn::Vec<U32> float_codes(hn::Vec<F32> values) {
  constexpr Grid kGrid = grid_of(Code);
  constexpr uint32_t kShift = 23 - kGrid.fraction_bits;
  constexpr int kSign = Code == Number::kE4M3 ? 7 : 3;
  const auto within = hn::Min(hn::Abs(values), hn::Set(F32(), kGrid.largest));
  const auto power = power_on<Code>(within);
  const auto sum = hn::Add(within, as_floats(hn::Add(power, constant(kShift << 23))));
  const auto lower = hn::ShiftRight<kShift>(hn::Sub(power, constant(bits_of(kGrid.least_normal))));
  return hn::OrAnd(hn::Add(as_bits(sum), lower), hn::ShiftRight<31 - kSign>(as_bits(values)),
                   constant(1U << kSign));
}

template <Number Weights, Number Quotient, Number Code>
void round_rows(const Tile& tile, const Format& given, const Scale* scales, uint8_t* codes,
                size_t pitch) {
  const F32 d;
  const hn::Rebind<uint8_t, F32> bytes;
  constexpr size_t kWidth = bytes_of(Weights);
  // The stores could alias anything that is reached through a pointer, so these are copies.
  const Format format = given;
  const auto [data, stride, rows, columns, ahead] = tile;
  const auto least = hn::Set(d, least_integer(format));
  const auto most = hn::Set(d, -least_integer(format) - 1);
  const auto rounder = hn::Set(d, kRounder + static_cast<float>(integer_shift(format)));
  for (size_t row = 0; row < rows; ++row, codes += pitch) {
    const uint8_t* from = data + row * stride;
    const Scale* scale = scales;
    for (size_t i = 0; i < columns; ++scale) {
      const size_t end = std::min<size_t>(i + format.width, columns);
      const auto divisor = hn::Set(d, scale->divisor);
      const auto zero = hn::Set(d, scale->zero);
      for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
        prefetch<2>(from + i * kWidth, ahead);
        const auto quotient = hn::Div(load_floats<Weights>(from + i * kWidth), divisor);
        const auto value = hn::Add(rounded_to<Quotient>(quotient), zero);
        hn::Vec<U32> made;
        if constexpr (Code == Number::kInteger) {
          const auto within = hn::Min(hn::Max(rounded_to<Quotient>(value), least), most);
          made = as_bits(hn::Add(within, rounder));
        } else {
          made = float_codes<Code>(value);
        }
        // Highway 1.0's TruncateTo is wrong with AVX-512 VBMI.
        const auto low = hn::BitCast(hn::RebindToSigned<U32>(), hn::And(made, constant(0xFF)));
        hn::StoreU(hn::DemoteTo(bytes, low), bytes, codes + i);
      }
      for (; i < end; ++i) codes[i] = code_of(load_weight(from, i, Weights), *scale, format);
    }
  }
}

template <Number Weights, Number Quotient>
auto* rounding_to(Number code) {
  return code == Number::kE4M3   ? round_rows<Weights, Quotient, Number::kE4M3>
         : code == Number::kE2M1 ? round_rows<Weights, Quotient, Number::kE2M1>
                                 : round_rows<Weights, Quotient, Number::kInteger>;
}

template <Number Weights>
auto* rounding_of(const Format& format) {
  return quotient_of(format) == Weights ? rounding_to<Weights, Weights>(format.code)
                                        : rounding_to<Weights, Number::kF32>(format.code);
}

void round(const Tile& tile, const Format& format, const Scale* scales, uint8_t* codes,
           size_t pitch) noexcept {
  const auto kernel = format.weights == Number::kBf16  ? rounding_of<Number::kBf16>(format)
                      : format.weights == Number::kF16 ? rounding_of<Number::kF16>(format)
                                                       : rounding_of<Number::kF32>(format);
  kernel(tile, format, scales, codes, pitch);
}
