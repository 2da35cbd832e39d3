// The exponents of an anchor: pairing, and Huffman codes. Included by simd.cc once per target.

Paired pair_exponents(ByteView plane, uint8_t* pairs, uint8_t* outliers) noexcept {
  const U8 d;
  if (plane.size() % (2 * kVectorBytes) != 0)
    return reference().pair_exponents(plane, pairs, outliers);
  const size_t half = plane.size() / 2;
  auto largest = hn::Zero(d);
  for (size_t i = 0; i < half; i += kVectorBytes)
    largest = hn::Max(largest, hn::Max(hn::LoadU(d, &plane[i]), hn::LoadU(d, &plane[half + i])));
  const uint8_t top = largest_of(largest);
  const auto deepest = hn::Set(d, kOutlier);
  // The outliers of the second half wait in the second half of their room.
  std::array<size_t, 2> counts = {};
  for (size_t i = 0; i < half; i += kVectorBytes) {
    const auto low = hn::Min(hn::Sub(hn::Set(d, top), hn::LoadU(d, &plane[i])), deepest);
    const auto high = hn::Min(hn::Sub(hn::Set(d, top), hn::LoadU(d, &plane[half + i])), deepest);
    hn::StoreU(hn::Or(low, hn::ShiftLeft<4>(high)), d, pairs + i);
    if (HWY_LIKELY(hn::AllFalse(d, hn::Eq(hn::Max(low, high), deepest)))) continue;
    for (size_t k = 0; k < 2; ++k) {
      uint64_t bits = 0;
      hn::StoreMaskBits(d, hn::Eq(k == 0 ? low : high, deepest), reinterpret_cast<uint8_t*>(&bits));
      for (; bits != 0; bits &= bits - 1)
        outliers[k * half + counts[k]++] = plane[k * half + i + std::countr_zero(bits)];
    }
  }
  std::memmove(outliers + counts[0], outliers + half, counts[1]);
  return {top, counts[0] + counts[1]};
}

/// Looks each byte up in the set, and adds the few that are missing one by one.
void find_values(ByteView bytes, ByteSet& set) noexcept {
  alignas(16) static constexpr std::array<uint8_t, 16> kBits = {1, 2, 4, 8, 16, 32, 64, 128,
                                                                1, 2, 4, 8, 16, 32, 64, 128};
  const U8 d;
  const hn::RebindToSigned<U8> with_sign;
  for (; bytes.size() >= kVectorBytes; bytes = bytes.subspan(kVectorBytes)) {
    const auto values = hn::LoadU(d, bytes.data());
    const auto low = hn::And(values, hn::Set(d, 15));
    const auto rows = hn::IfThenElse(
        hn::RebindMask(d, hn::Lt(hn::BitCast(with_sign, values), hn::Zero(with_sign))),
        hn::TableLookupBytes(hn::LoadDup128(d, &set.rows[16]), low),
        hn::TableLookupBytes(hn::LoadDup128(d, set.rows.data()), low));
    const auto bits =
        hn::TableLookupBytes(hn::LoadDup128(d, kBits.data()), hn::ShiftRight<4>(values));
    const auto is_new = hn::Eq(hn::And(rows, bits), hn::Zero(d));
    if (HWY_LIKELY(hn::AllFalse(d, is_new))) continue;
    uint64_t lanes = 0;
    hn::StoreMaskBits(d, is_new, reinterpret_cast<uint8_t*>(&lanes));
    for (; lanes != 0; lanes &= lanes - 1) set.add(bytes[std::countr_zero(lanes)]);
  }
  reference().find_values(bytes, set);
}

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3_DL
// Highway has no look-up in a table of 256 bytes.
// NOLINTBEGIN(portability-simd-intrinsics)

/// One byte of each of 256 codes, in registers.
class ByteTable {
 public:
  HWY_INLINE ByteTable(const Codes& codes, unsigned shift) {
    alignas(64) uint8_t bytes[256];
    for (size_t i = 0; i < 256; ++i) bytes[i] = codes[i] >> shift;
    for (size_t k = 0; k < 4; ++k) quarters_[k] = _mm512_load_si512(bytes + 64 * k);
  }
  HWY_INLINE __m512i operator[](__m512i at) const {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(at),
                                  _mm512_permutex2var_epi8(quarters_[0], at, quarters_[1]),
                                  _mm512_permutex2var_epi8(quarters_[2], at, quarters_[3]));
  }

 private:
  __m512i quarters_[4];
};

/// Appends 32 codes at a time. Four codes make a lane of at least 8 bits, so a byte of the output
/// takes its bits from at most two lanes.
class CodeAppender {
 public:
  HWY_INLINE explicit CodeAppender(BitCursor cursor)
      : next_(cursor.next),
        position_(hn::Set(U64(), cursor.used)),
        partial_(hn::Set(U64(), cursor.pending)) {}

  HWY_INLINE void append(hn::Vec<U32> codes) {
    const U64 d;
    const auto first_length = hn::And(hn::ShiftRight<kLengthShift>(codes), constant(15));
    const auto second = hn::And(hn::ShiftRight<16>(codes), constant(kCodeMask));
    const auto twos = hn::BitCast(d, hn::OrAnd(second << first_length, codes, constant(kCodeMask)));
    const auto lengths =
        hn::BitCast(d, hn::Add(first_length, hn::ShiftRight<16 + kLengthShift>(codes)));
    const auto low_half = hn::Set(d, UINT32_MAX);
    const auto fours =
        hn::OrAnd(hn::ShiftRight<32>(twos) << hn::And(lengths, low_half), twos, low_half);
    const auto length = hn::SumsOf8(hn::BitCast(U8(), lengths));

    const auto start = hn::And(sums_.before_each(length, position_), hn::Set(d, 7));
    const auto whole_bits = hn::AndNot(hn::Set(d, 7), hn::Add(start, length));
    const auto bits = fours << start;
    const auto partial = bits >> whole_bits;
    const __m512i joined =
        _mm512_or_si512(bits.raw, _mm512_alignr_epi64(partial.raw, partial_.raw, 7));
    partial_ = partial;
    const __mmask64 whole = _mm512_testn_epi8_mask((hn::Set(d, UINT64_MAX) << whole_bits).raw,
                                                   hn::Set(d, UINT64_MAX).raw);
    _mm512_storeu_si512(next_, _mm512_maskz_compress_epi8(whole, joined));
    next_ += hwy::PopCount(whole);
  }

  HWY_INLINE BitCursor cursor() const {
    return {next_, hn::GetLane(hn::Reverse(U64(), partial_)),
            static_cast<unsigned>(hn::GetLane(position_) % 8)};
  }

 private:
  LaneSums sums_;
  uint8_t* next_;
  hn::Vec<U64> position_;  ///< In bits, in every lane.
  hn::Vec<U64> partial_;   ///< The last lane has the bits of the byte that is partly written.
};

BitCursor pack_codes(ByteView symbols, const Codes& codes, BitCursor out) noexcept {
  // The symbols are reversed, and dealt out so that unpacking leaves 32 in a row in each vector.
  alignas(64) static constexpr auto kOrder = [] {
    std::array<uint8_t, 64> order = {};
    for (size_t i = 0; i < 64; ++i) order[i] = 63 - (i / 16 * 8 + i % 8 + i % 16 / 8 * 32);
    return order;
  }();
  const ByteTable low_bytes(codes, 0);
  const ByteTable high_bytes(codes, 8);
  CodeAppender appender(out);
  for (; symbols.size() >= 64; symbols = symbols.first(symbols.size() - 64)) {
    const __m512i at = _mm512_permutexvar_epi8(_mm512_load_si512(kOrder.data()),
                                               _mm512_loadu_si512(symbols.last(64).data()));
    const __m512i low = low_bytes[at];
    const __m512i high = high_bytes[at];
    appender.append({_mm512_unpacklo_epi8(low, high)});
    appender.append({_mm512_unpackhi_epi8(low, high)});
  }
  return reference().pack_codes(symbols, codes, appender.cursor());
}

// NOLINTEND(portability-simd-intrinsics)
#else

BitCursor pack_codes(ByteView symbols, const Codes& codes, BitCursor out) noexcept {
  for (; symbols.size() >= 4; symbols = symbols.first(symbols.size() - 4)) {
    uint64_t bits = 0;
    unsigned length = 0;
    WEIGHTPULSE_UNROLL
    for (const uint8_t symbol : symbols.last<4>()) {
      bits = bits << (codes[symbol] >> kLengthShift) | (codes[symbol] & kCodeMask);
      length += codes[symbol] >> kLengthShift;
    }
    out.put(bits, length);
  }
  return reference().pack_codes(symbols, codes, out);
}

#endif
