// Class kernels for blocks in which most lanes change. They distribute every lane to its class,
// which costs less than finding each change's ordinal. Included by simd.cc once per target.

/// GCC would turn a memcpy of at most a batch into a string instruction, which is slow to start.
template <typename T>
HWY_INLINE void read_lanes(const uint8_t* block, size_t first, size_t count, T* out) {
  std::copy_n(block + first * sizeof(T), count * sizeof(T), reinterpret_cast<uint8_t*>(out));
}

template <typename T>
HWY_INLINE void classes_of(const T* lanes, size_t count, ClassRule rule, uint8_t* classes) {
  for (size_t i = 0; i < count; ++i) classes[i] = class_of(lanes[i], rule);
}

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
/// AVX-512 moves 16 lanes of a class at once, which pays only for the first classes: nearly all
/// lanes are in those.
constexpr size_t kCommonClasses = 8;

/// Calls `move(c, quarter, mask)` for each common class of a word, and returns the other lanes.
template <typename Move>
HWY_INLINE uint64_t move_common(const uint8_t* class_at, Move move) {
  const __m512i classes = _mm512_loadu_si512(class_at);
  WEIGHTPULSE_UNROLL
  for (size_t c = 0; c < kCommonClasses; ++c) {
    const uint64_t members =
        _mm512_cmpeq_epi8_mask(classes, _mm512_set1_epi8(static_cast<char>(c)));
    WEIGHTPULSE_UNROLL
    for (size_t quarter = 0; quarter < 4; ++quarter)
      move(c, quarter, static_cast<__mmask16>(members >> 16 * quarter));
  }
  return _mm512_cmpge_epu8_mask(classes, _mm512_set1_epi8(kCommonClasses));
}

/// `deal_words` appends each step to its class's list, and `gather_words` does the reverse. Both
/// take only whole words, and return how many lanes they have done.
HWY_INLINE size_t deal_words(const uint8_t* class_at, const int32_t* steps, size_t count,
                             int32_t** ends) {
  int32_t* common[kCommonClasses];
  std::copy_n(ends, kCommonClasses, common);
  for (size_t first = 0; first + 64 <= count; first += 64) {
    uint64_t rest =
        move_common(class_at + first, [&](size_t c, size_t quarter, __mmask16 mask) HWY_ATTR {
          const __m512i all = _mm512_loadu_si512(steps + first + 16 * quarter);
          _mm512_storeu_si512(common[c], _mm512_mask_compress_epi32(all, mask, all));
          common[c] += hwy::PopCount(mask);
        });
    for (; rest != 0; rest &= rest - 1) {
      const size_t i = first + hwy::Num0BitsBelowLS1Bit_Nonzero64(rest);
      *ends[class_at[i]]++ = steps[i];
    }
  }
  std::copy_n(common, kCommonClasses, ends);
  return count - count % 64;
}

HWY_INLINE size_t gather_words(const uint8_t* class_at, const int32_t** next, size_t count,
                               int32_t* steps) {
  const int32_t* common[kCommonClasses];
  std::copy_n(next, kCommonClasses, common);
  for (size_t first = 0; first + 64 <= count; first += 64) {
    __m512i all[4] = {};
    uint64_t rest =
        move_common(class_at + first, [&](size_t c, size_t quarter, __mmask16 mask) HWY_ATTR {
          all[quarter] =
              _mm512_mask_expand_epi32(all[quarter], mask, _mm512_loadu_si512(common[c]));
          common[c] += hwy::PopCount(mask);
        });
    std::memcpy(steps + first, all, sizeof(all));
    for (; rest != 0; rest &= rest - 1) {
      const size_t i = first + hwy::Num0BitsBelowLS1Bit_Nonzero64(rest);
      steps[i] = *next[class_at[i]]++;
    }
  }
  std::copy_n(common, kCommonClasses, next);
  return count - count % 64;
}
#else
constexpr auto deal_words = [](auto&&... /*unused*/) { return size_t{0}; };
constexpr auto gather_words = deal_words;
#endif

HWY_INLINE bool has_zero(const int32_t* stretch) {
  const hn::CappedTag<int32_t, kStretch> d;
  auto zeros = hn::FirstN(d, 0);
  WEIGHTPULSE_UNROLL
  for (size_t i = 0; i < kStretch; i += hn::MaxLanes(d))
    zeros = hn::Or(zeros, hn::Eq(hn::LoadU(d, stretch + i), hn::Zero(d)));
  return !hn::AllFalse(d, zeros);
}

/// Packs the `values` whose step is not zero into `kept`, and their indices plus `first` into
/// `numbers`. Returns how many were packed. `kept` may be `values`; both outputs need room for
/// `count`.
template <typename T, typename Number>
HWY_INLINE size_t keep_changed(const int32_t* steps, const T* values, size_t count, size_t first,
                               uint8_t* kept, Number* numbers) {
  size_t size = 0;
  for (size_t at = 0; at < count; at += kStretch) {
    if (at + kStretch <= count && !has_zero(steps + at)) {
      T stretch[kStretch];
      std::memcpy(stretch, values + at, sizeof(stretch));
      std::memcpy(kept + size * sizeof(T), stretch, sizeof(stretch));
      const hn::CappedTag<Number, kStretch> d;
      WEIGHTPULSE_UNROLL
      for (size_t i = 0; i < kStretch; i += hn::MaxLanes(d)) {
        const auto start = hn::Set(d, static_cast<Number>(first + at + i));
        hn::StoreU(hn::Add(hn::Iota(d, 0), start), d, numbers + size + i);
      }
      size += kStretch;
      continue;
    }
    for (size_t i = at; i < std::min(count, at + kStretch); ++i) {
      const bool is_changed = steps[i] != 0;
      store(kept + size * sizeof(T), values[i]);
      numbers[size] = static_cast<Number>(first + i);
      size += is_changed ? 1 : 0;
    }
  }
  return size;
}

template <typename T>
Scanned compare_dense(Block old, const uint8_t* fresh, Found found, ClassRule rule,
                      ClassCursors& classes, ClassIndex& /*index*/) noexcept {
  const uint64_t hashed = remainder({fresh, old.lanes * sizeof(T)});
  int32_t* ends[kClasses];
  for (size_t c = 0; c < kClasses; ++c) ends[c] = classes[c].step;
  size_t count = 0;
  for (size_t first = 0; first < old.lanes; first += kBatch) {
    const size_t size = std::min(kBatch, old.lanes - first);
    // The steps and the new bits must agree even if the weights are being written, so each lane
    // is read once.
    T before[kBatch];
    T after[kBatch];
    read_lanes(old.data, first, size, before);
    read_lanes(fresh, first, size, after);
    for (size_t line = 0; line < sizeof(before); line += kLine)
      prefetch(old.data, first * sizeof(T) + kReadAhead + line);
    uint8_t class_at[kBatch];
    int32_t steps[kBatch];
    classes_of(before, size, rule, class_at);
    for (size_t i = 0; i < size; ++i) steps[i] = step_between(before[i], after[i]);
    WEIGHTPULSE_UNROLL
    for (size_t i = deal_words(class_at, steps, size, ends); i < size; ++i)
      *ends[class_at[i]]++ = steps[i];
    count +=
        keep_changed(steps, after, size, first, found.values + count * sizeof(T), found.at + count);
  }
  for (size_t c = 0; c < kClasses; ++c) {
    auto& [ordinal, step, members] = classes[c];
    const auto added = static_cast<size_t>(ends[c] - step);
    const size_t changed =
        keep_changed(step, step, added, members, reinterpret_cast<uint8_t*>(step), ordinal);
    ordinal += changed;
    step += changed;
    members += added;
  }
  return {count, hashed};
}

template <typename T>
Scanned locate_dense(Block old, Found found, ClassRule rule, ClassCursors& classes,
                     ClassIndex& index) noexcept {
  ReadAhead<false> ahead(old, sizeof(T));
  const uint64_t hashed =
      Scanner<T, false, true>(nullptr, rule, &index).run(old, old.data, ahead).remainder;
  count_members(index, divide_up(old.lanes, kQuadLanes), ahead);

  // A step for every member, class after class. If the weights are written meanwhile, a class may
  // read past its own steps, but by at most a block, so the array holds two blocks.
  int32_t dealt[2 * kBlockLanes];
  std::fill_n(dealt,
              std::min(divide_up(old.lanes, kGroupWords * 64) * kGroupWords * 64, kBlockLanes), 0);
  const int32_t* next[kClasses];
  const int32_t* past_last_change[kClasses];
  int32_t* start = dealt;
  for (size_t c = 0; c < kClasses; start += index.members[c++]) {
    auto [ordinal, step, members] = classes[c];
    const uint32_t end = members + index.members[c];
    for (; ordinal[kStretch - 1] < end; ordinal += kStretch, step += kStretch) {
      if (ordinal[kStretch - 1] - ordinal[0] == kStretch - 1) {
        std::memcpy(start + (*ordinal - members), step, kStretch * sizeof(*step));
      } else {
        for (size_t i = 0; i < kStretch; ++i) start[ordinal[i] - members] = step[i];
      }
    }
    for (; *ordinal < end; ++ordinal, ++step) start[*ordinal - members] = *step;
    next[c] = start;
    past_last_change[c] =
        ordinal == classes[c].ordinal ? start : start + (ordinal[-1] - members) + 1;
    classes[c] = {ordinal, step, end};
  }

  size_t count = 0;
  for (size_t first = 0; first < old.lanes; first += kBatch) {
    const size_t size = std::min(kBatch, old.lanes - first);
    T lanes[kBatch];
    uint8_t class_at[kBatch];
    int32_t steps[kBatch];
    read_lanes(old.data, first, size, lanes);
    classes_of(lanes, size, rule, class_at);
    WEIGHTPULSE_UNROLL
    for (size_t i = gather_words(class_at, next, size, steps); i < size; ++i)
      steps[i] = *next[class_at[i]]++;
    for (size_t i = 0; i < size; ++i) lanes[i] = take_step(lanes[i], steps[i]);
    count +=
        keep_changed(steps, lanes, size, first, found.values + count * sizeof(T), found.at + count);
  }
  // The index counts the padding of a short block as members.
  for (size_t c = 0; c < kClasses; ++c) {
    if (next[c] < past_last_change[c]) return {kOutOfRange, 0};
  }
  return {count, hashed};
}
