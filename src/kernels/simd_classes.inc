// The class index: from a lane to its ordinal among the members of its class, and back.
// Included by simd.cc once per target.

constexpr size_t kGroupWords = 32;
constexpr size_t kQuads = ClassIndex::kWords / 4;
constexpr size_t kGroups = ClassIndex::kWords / kGroupWords;

/// kVectorBytes lanes in registers. Weights are seldom aligned, and a load that spans two cache
/// lines costs twice, so each byte is loaded once.
template <typename T>
struct Loaded {
  HWY_INLINE explicit Loaded(const uint8_t* lanes) {
    WEIGHTPULSE_UNROLL
    for (size_t k = 0; k < sizeof(T); ++k) vectors[k] = hn::LoadU(U8(), lanes + k * kVectorBytes);
  }
  hn::Vec<U8> vectors[sizeof(T)];
};

/// The top byte of each lane, with the sign shifted out.
template <typename T>
HWY_INLINE hn::Vec<U8> leading_bytes(const Loaded<T>& lanes) {
  if constexpr (sizeof(T) == 1) {
    return hn::Add(lanes.vectors[0], lanes.vectors[0]);
  } else {
    const hn::ScalableTag<uint16_t> d;
    hn::Vec<decltype(d)> halves[2];
    for (size_t k = 0; k < 2; ++k) {
      auto upper = hn::BitCast(d, lanes.vectors[k * sizeof(T) / 2]);
      if constexpr (sizeof(T) == 4) {
        upper = hn::ConcatOdd(d, hn::BitCast(d, lanes.vectors[2 * k + 1]), upper);
      }
      halves[k] = hn::Add(upper, upper);
    }
    return hn::ConcatOdd(U8(), hn::BitCast(U8(), halves[1]), hn::BitCast(U8(), halves[0]));
  }
}

/// Writes the bit planes of the classes. Exponents stay at the top of their byte throughout.
class Classifier {
 public:
  HWY_INLINE explicit Classifier(ClassRule rule) {
    const unsigned shift = 8 - rule.exponent_bits;
    exponent_mask_ = hn::Set(U8(), static_cast<uint8_t>(0xFF << shift));
    top_ = hn::Set(U8(), static_cast<uint8_t>(rule.top << shift));
    last_ = hn::Set(U8(), static_cast<uint8_t>((kClasses - 1) << shift));
    for (unsigned b = 0; b < 4; ++b)
      bits_[b] = hn::Set(U8(), static_cast<uint8_t>(1 << (shift + b)));
  }

  /// Writes the classes of the lanes from `lane` on, of the word that lies at `slot`.
  template <typename T>
  HWY_INLINE void classify(const Loaded<T>& lanes, size_t slot, size_t lane,
                           ClassIndex& index) const {
    const auto exponents = hn::And(leading_bytes(lanes), exponent_mask_);
    const auto classes = hn::Min(hn::SaturatedSub(top_, exponents), last_);
    WEIGHTPULSE_UNROLL
    for (size_t b = 0; b < 4; ++b) {
      auto* plane = reinterpret_cast<uint8_t*>(&index.planes[b].words[slot]);
      hn::StoreMaskBits(U8(), hn::TestBit(classes, bits_[b]), plane + lane / 8);
    }
  }

 private:
  hn::Vec<U8> exponent_mask_, top_, last_, bits_[4];
};

using U64 = hn::ScalableTag<uint64_t>;
constexpr size_t kWordsPerVector = kVectorBytes / 8;

/// Running sums across the lanes of a vector.
class LaneSums {
 public:
  HWY_INLINE LaneSums() {
    for (size_t s = 0; s < kSteps; ++s) {
      alignas(64) uint64_t from[kWordsPerVector];
      for (size_t i = 0; i < kWordsPerVector; ++i) from[i] = (i - (1 << s)) % kWordsPerVector;
      earlier_[s] = hn::SetTableIndices(U64(), from);
    }
    last_ = hn::IndicesFromVec(U64(), hn::Set(U64(), kWordsPerVector - 1));
  }

  /// The sum of `carry` and all earlier lanes. Adds every lane to `carry`.
  HWY_INLINE hn::Vec<U64> before_each(hn::Vec<U64> values, hn::Vec<U64>& carry) const {
    auto sums = values;
    WEIGHTPULSE_UNROLL
    for (size_t s = 0; s < kSteps; ++s) {
      sums = hn::Add(sums, hn::IfThenZeroElse(hn::FirstN(U64(), 1 << s),
                                              hn::TableLookupLanes(sums, earlier_[s])));
    }
    sums = hn::Add(sums, carry);
    carry = hn::TableLookupLanes(sums, last_);
    return hn::Sub(sums, values);
  }

 private:
  static constexpr size_t kSteps = std::countr_zero(kWordsPerVector);
  using Indices = decltype(hn::IndicesFromVec(U64(), hn::Zero(U64())));
  Indices earlier_[kSteps], last_;
};

/// A mask of the lanes whose two class bits, in planes `low` and `high`, equal `value`.
HWY_INLINE hn::Vec<U64> spelling(size_t value, hn::Vec<U64> low, hn::Vec<U64> high) {
  if (value == 0) return hn::Not(hn::Or(low, high));
  if (value == 1) return hn::AndNot(high, low);
  return value == 2 ? hn::AndNot(low, high) : hn::And(low, high);
}

/// Counts the members of classes 4 * Upper to 4 * Upper + 3. A 64-bit lane packs four 16-bit
/// counts: those of four words when they are stored, and of four classes when they are summed.
template <size_t Upper, typename Ahead>
HWY_INLINE void count_four_classes(ClassIndex& index, size_t quads, Ahead& ahead) {
  const U64 d;
  const LaneSums lane_sums;
  auto carry = hn::Zero(d);
  for (size_t quad = 0; quad < quads; quad += kWordsPerVector) {
    hn::Vec<U64> within[4];
    hn::Vec<U64> totals[4];
    WEIGHTPULSE_UNROLL
    for (size_t part = 0; part < 4; ++part) {
      const auto plane = [&](size_t b) HWY_ATTR {
        return hn::Load(d, &index.planes[b].words[part * kQuads + quad]);
      };
      if (part % 2 == 0) ahead.next_line();
      const auto upper = spelling(Upper, plane(2), plane(3));
      WEIGHTPULSE_UNROLL
      for (size_t c = 0; c < 4; ++c) {
        const auto count = hn::PopulationCount(hn::And(upper, spelling(c, plane(0), plane(1))));
        const int shift = static_cast<int>(16 * part);
        within[c] =
            part == 0 ? hn::Zero(d) : hn::Or(within[c], hn::ShiftLeftSame(totals[c], shift));
        totals[c] = part == 0 ? count : hn::Add(totals[c], count);
      }
    }
    const auto packed = hn::Or(hn::Or(totals[0], hn::ShiftLeft<16>(totals[1])),
                               hn::Or(hn::ShiftLeft<32>(totals[2]), hn::ShiftLeft<48>(totals[3])));
    const auto earlier = hn::BitCast(U8(), lane_sums.before_each(packed, carry));
    WEIGHTPULSE_UNROLL
    for (size_t c = 0; c < 4; ++c) {
      const auto spread =
          hn::TableLookupBytes(earlier, hn::LoadDup128(U8(), kSpreadField[c].data()));
      store_vector(
          hn::Add(within[c], hn::BitCast(d, spread)), d,
          reinterpret_cast<uint8_t*>(&index.before_word[4 * ((4 * Upper + c) * kQuads + quad)]));
    }
  }
  const uint64_t members = hn::GetLane(carry);
  for (size_t c = 0; c < 4; ++c) index.members[4 * Upper + c] = members >> (16 * c) & 0xFFFF;
}

/// Completes the index from the planes of `quads` times 256 lanes, and returns its group count.
/// The last group is filled up with members of class 0.
template <typename Ahead>
HWY_INLINE size_t count_members(ClassIndex& index, size_t quads, Ahead& ahead) {
  const size_t groups = divide_up(quads, kGroupWords / 4);
  const size_t padded = groups * kGroupWords / 4;
  if (padded != quads) {
    for (auto& plane : index.planes) {
      for (size_t part = 0; part < 4; ++part)
        std::fill_n(&plane.words[part * kQuads + quads], padded - quads, 0);
    }
  }
  count_four_classes<0>(index, padded, ahead);
  count_four_classes<1>(index, padded, ahead);
  count_four_classes<2>(index, padded, ahead);
  count_four_classes<3>(index, padded, ahead);
  return groups;
}

/// Where a word lies in each plane.
constexpr uint16_t slot_of(uint16_t word) { return word % 4 * kQuads + word / 4; }

/// One bit for each lane of a word that is in class `c`.
HWY_INLINE uint64_t members_in(const ClassIndex& index, size_t slot, size_t c) {
  const auto plane = [&](size_t b) { return index.planes[b].words[slot] ^ kClassFlips[c][b]; };
  return plane(0) & plane(1) & plane(2) & plane(3);
}

/// The position of the set bit that has `ordinal` set bits below it.
HWY_INLINE size_t select_bit(uint64_t bits, size_t ordinal) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
  // Some CPUs with AVX2 take hundreds of cycles for pdep; none with AVX-512 does.
  return _tzcnt_u64(_pdep_u64(uint64_t{1} << ordinal, bits));
#else
  constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t counts = bits - (bits >> 1 & 0x55 * kOnes);
  counts = (counts & 0x33 * kOnes) + (counts >> 2 & 0x33 * kOnes);
  const uint64_t running = ((counts + (counts >> 4)) & 0x0F * kOnes) * kOnes;
  const size_t shift = 8 * hwy::PopCount(((ordinal | 0x80) * kOnes - running) & 0x80 * kOnes);
  return shift + kSelectInByte[bits >> shift & 0xFF][ordinal - (running << 8 >> shift & 0xFF)];
#endif
}

/// The index of the last of `Count` rising values that is at most `ordinal`.
template <size_t Count>
HWY_INLINE size_t last_at_most(const uint16_t* values, uint32_t ordinal) {
  const hn::CappedTag<int16_t, Count> d;
  const auto limit = hn::Set(d, static_cast<int16_t>(ordinal));
  size_t larger = 0;
  WEIGHTPULSE_UNROLL
  for (size_t i = 0; i < Count; i += hn::MaxLanes(d)) {
    const auto next = hn::Load(d, reinterpret_cast<const int16_t*>(values + i));
    larger += hn::CountTrue(d, hn::Gt(next, limit));
  }
  return Count - 1 - larger;
}

/// Finds the word that holds a member of one class: first its group, then the word in the group.
class WordFinder {
 public:
  HWY_INLINE WordFinder(const uint16_t* before_word, size_t groups) : before_word_(before_word) {
    WEIGHTPULSE_UNROLL
    for (size_t group = 0; group < kGroups; ++group) {
      before_group_[group] = group < groups ? before_word[group * kGroupWords] : INT16_MAX;
    }
  }

  /// `ordinal` must be below the class's member count.
  HWY_INLINE size_t find(uint32_t ordinal) const {
    const size_t first = kGroupWords * last_at_most<kGroups>(before_group_, ordinal);
    return first + last_at_most<kGroupWords>(before_word_ + first, ordinal);
  }

 private:
  alignas(64) uint16_t before_group_[kGroups];
  const uint16_t* before_word_;
};
