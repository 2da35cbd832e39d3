// One pass over a block that compares, classifies and hashes. Included by simd.cc once per target.

constexpr size_t kQuadLanes = 256;

/// The words of a block that have a changed lane. Which words change cannot be predicted, so both
/// adding words and reading them back are branch-free.
struct ChangedWords {
  uint64_t bits[ClassIndex::kWords + 1];
  uint32_t first_lane[ClassIndex::kWords + 1];
};

/// A bit for each lane that is the same.
template <typename T>
HWY_INLINE uint64_t same_lanes(const Loaded<T>& before, const Loaded<T>& after) {
  const hn::ScalableTag<T> d;
  uint64_t same = 0;
  WEIGHTPULSE_UNROLL
  for (size_t k = 0; k < sizeof(T); ++k) {
    uint64_t part = 0;
    hn::StoreMaskBits(d,
                      hn::Eq(hn::BitCast(d, before.vectors[k]), hn::BitCast(d, after.vectors[k])),
                      reinterpret_cast<uint8_t*>(&part));
    same |= part << k * hn::MaxLanes(d);
  }
  return same;
}

/// Hashes the `lanes` that lie at `offset` in `quad`, from their registers if those suit the CRC.
template <typename T, typename D = FoldTag>
HWY_INLINE void hash(const Loaded<T>& lanes, const uint8_t* quad, size_t offset, Folder& folder) {
  constexpr size_t kStep = 8 * hn::MaxLanes(D());
  WEIGHTPULSE_UNROLL
  for (size_t i = 0; i < sizeof(lanes.vectors); i += kStep) {
    if constexpr (kStep == kVectorBytes) {
      folder.add(offset + i, hn::BitCast(D(), lanes.vectors[i / kStep]));
    } else {
      folder.add(offset + i, load_vector(D(), quad + offset + i));
    }
  }
}

/// Hashes the new lanes. With `Compare`, also lists and counts the words that differ from the old
/// lanes. With `Classify`, also writes the class planes of the old lanes.
template <typename T, bool Compare, bool Classify>
class Scanner {
 public:
  HWY_INLINE Scanner(ChangedWords* changed, ClassRule rule, ClassIndex* index)
      : classifier_(rule), index_(index), changed_(changed) {}

  HWY_INLINE Scanned run(Block old, const uint8_t* fresh, ReadAhead<Compare>& ahead) {
    Folder folder;
    const size_t whole = old.lanes - old.lanes % kQuadLanes;
    for (size_t lane = 0; lane < whole; lane += kQuadLanes) {
      scan_quad(old.data + lane * sizeof(T), fresh + lane * sizeof(T), lane, folder);
      WEIGHTPULSE_UNROLL
      for (size_t i = 0; i != kLinesAhead; ++i) ahead.next_line();
    }
    const ByteView tail(fresh + whole * sizeof(T), (old.lanes - whole) * sizeof(T));
    if (!tail.empty()) {
      uint8_t padded[2][kQuadBytes] = {};
      std::copy_n(old.data + whole * sizeof(T), tail.size(), padded[0]);
      std::copy_n(tail.data(), tail.size(), padded[1]);
      Folder unused;
      scan_quad(padded[0], padded[1], whole, unused);
    }
    return {words_, folder.finish(tail)};
  }

 private:
  static constexpr size_t kQuadBytes = kQuadLanes * sizeof(T);
  /// For each quad. A scan that does not classify waits for memory anyway.
  static constexpr size_t kLinesAhead = Classify ? kQuadBytes / kLine / 2 : 0;

  HWY_INLINE void scan_quad(const uint8_t* before, const uint8_t* after, size_t first_lane,
                            Folder& folder) {
    WEIGHTPULSE_UNROLL
    for (size_t part = 0; part < 4; ++part) {
      WEIGHTPULSE_UNROLL
      for (size_t line = part * sizeof(T); line < (part + 1) * sizeof(T); ++line) {
        prefetch(before, kReadAhead + line * kLine);
        if constexpr (Compare) prefetch(after, kReadAhead + line * kLine);
      }
      uint64_t same = 0;
      WEIGHTPULSE_UNROLL
      for (size_t lane = 0; lane < 64; lane += kVectorBytes) {
        const size_t offset = (part * 64 + lane) * sizeof(T);
        const Loaded<T> old(before + offset);
        const Loaded<T> fresh = Compare ? Loaded<T>(after + offset) : old;
        hash(fresh, after, offset, folder);
        if constexpr (Compare) same |= same_lanes(old, fresh) << lane;
        if constexpr (Classify)
          classifier_.classify(old, part * kQuads + first_lane / kQuadLanes, lane, *index_);
      }
      if constexpr (Compare) {
        changed_->bits[words_] = ~same;
        changed_->first_lane[words_] = static_cast<uint32_t>(first_lane + part * 64);
        words_ += ~same != 0 ? 1 : 0;
      }
    }
  }

  Classifier classifier_;
  ClassIndex* index_;
  ChangedWords* changed_;
  size_t words_ = 0;
};

/// Lists the changed lanes of `words` words in rising order, and returns their number.
template <typename T>
HWY_INLINE size_t list_changes(ChangedWords& changed, size_t words, const uint8_t* after,
                               Found found, ReadAhead<true>& ahead) {
  changed.bits[words] = 0;
  uint64_t bits = changed.bits[0];
  size_t count = 0;
  for (size_t word = 0; word < words; ++count) {
    const size_t at = changed.first_lane[word] + hwy::Num0BitsBelowLS1Bit_Nonzero64(bits);
    found.at[count] = static_cast<uint16_t>(at);
    store(found.values + count * sizeof(T), load<T>(after + at * sizeof(T)));
    bits &= bits - 1;
    const uint64_t done = bits == 0 ? 1 : 0;
    bits |= changed.bits[word + 1] & -done;
    word += done;
    if (count % 2 == 0) ahead.next_line();
  }
  return count;
}

template <typename T>
Scanned compare(Block old, const uint8_t* fresh, Found found) noexcept {
  ChangedWords changed;
  ReadAhead<true> ahead(old, sizeof(T), fresh);
  const Scanned words = Scanner<T, true, false>(&changed, {8, 0}, nullptr).run(old, fresh, ahead);
  return {list_changes<T>(changed, words.count, fresh, found, ahead), words.remainder};
}

/// Appends up to kBatch changes to their classes. `ahead` goes by value, to stay in registers.
template <typename T>
HWY_NOINLINE ReadAhead<true> ordinal_batch(const uint8_t* old_lanes, Found found, size_t size,
                                           ClassRule rule, ClassCursors& classes,
                                           const ClassIndex& index, ReadAhead<true> ahead) {
  T old[kBatch];
  for (size_t i = 0; i < size; ++i) old[i] = load<T>(old_lanes + found.at[i] * sizeof(T));
  // This loop vectorizes, so it precomputes all that it can for the scalar loop below.
  int32_t steps[kBatch];
  uint16_t class_at[kBatch];
  uint16_t slots[kBatch];
  uint16_t counts_at[kBatch];
  for (size_t i = 0; i < size; ++i) {
    steps[i] = step_between(old[i], load<T>(found.values + i * sizeof(T)));
    class_at[i] = class_of(old[i], rule);
    slots[i] = slot_of(found.at[i] / 64);
    counts_at[i] = class_at[i] * ClassIndex::kWords + found.at[i] / 64;
  }
  for (size_t i = 0; i < size; ++i) {
    const uint64_t earlier =
        members_in(index, slots[i], class_at[i]) & ~(UINT64_MAX << found.at[i] % 64);
    ClassCursor& cursor = classes[class_at[i]];
    *cursor.ordinal++ = cursor.members + index.before_word[counts_at[i]] + hwy::PopCount(earlier);
    *cursor.step++ = steps[i];
    ahead.next_line();
  }
  return ahead;
}

template <typename T>
Scanned compare_by_class(Block old, const uint8_t* fresh, Found found, ClassRule rule,
                         ClassCursors& classes, ClassIndex& index) noexcept {
  ChangedWords changed;
  ReadAhead<true> ahead(old, sizeof(T), fresh);
  const Scanned words = Scanner<T, true, true>(&changed, rule, &index).run(old, fresh, ahead);
  count_members(index, divide_up(old.lanes, kQuadLanes), ahead);
  const size_t count = list_changes<T>(changed, words.count, fresh, found, ahead);
  for (size_t first = 0; first < count; first += kBatch) {
    ahead = ordinal_batch<T>(old.data, {found.at + first, found.values + first * sizeof(T)},
                             std::min(kBatch, count - first), rule, classes, index, ahead);
  }
  for (size_t c = 0; c < kClasses; ++c) classes[c].members += index.members[c];
  return {count, words.remainder};
}

/// Changes whose word is known, but not yet their lane.
struct Unplaced {
  uint16_t word[kBatch];
  uint8_t class_at[kBatch];
  uint8_t ordinal_in_word[kBatch];
  int32_t step[kBatch];
};

/// Writes the batch to `found`, or returns false if a change lies past the last lane.
template <typename T>
HWY_NOINLINE bool place_batch(const Unplaced& batch, size_t size, Block old,
                              const ClassIndex& index, Found found) {
  size_t last = 0;
  for (size_t i = 0; i < size; ++i) {
    const uint16_t word = batch.word[i];
    const size_t at =
        size_t{64} * word +
        select_bit(members_in(index, slot_of(word), batch.class_at[i]), batch.ordinal_in_word[i]);
    found.at[i] = static_cast<uint16_t>(at);
    last = std::max(last, at);
  }
  if (last >= old.lanes) return false;
  T values[kBatch];
  for (size_t i = 0; i < size; ++i) values[i] = load<T>(old.data + found.at[i] * sizeof(T));
  for (size_t i = 0; i < size; ++i) values[i] = take_step(values[i], batch.step[i]);
  std::memcpy(found.values, values, size * sizeof(T));
  return true;
}

template <typename T>
Scanned locate(Block old, Found found, ClassRule rule, ClassCursors& classes,
               ClassIndex& index) noexcept {
  ReadAhead<false> ahead(old, sizeof(T));
  const uint64_t remainder =
      Scanner<T, false, true>(nullptr, rule, &index).run(old, old.data, ahead).remainder;
  const size_t groups = count_members(index, divide_up(old.lanes, kQuadLanes), ahead);
  Unplaced batch;
  size_t size = 0;
  size_t count = 0;
  const auto place = [&]() HWY_ATTR {
    const Found rest = {found.at + count, found.values + count * sizeof(T)};
    count += size;
    return place_batch<T>(batch, std::exchange(size, 0), old, index, rest);
  };
  for (size_t c = 0; c < kClasses; ++c) {
    const uint32_t start = classes[c].members;
    const uint32_t end = start + index.members[c];
    uint32_t* ordinal = classes[c].ordinal;
    int32_t* step = classes[c].step;
    const uint16_t* before_word = &index.before_word[c * ClassIndex::kWords];
    if (*ordinal < end) {
      const WordFinder finder(before_word, groups);
      for (; *ordinal < end; ++ordinal, ++step) {
        const size_t word = finder.find(*ordinal - start);
        batch.word[size] = static_cast<uint16_t>(word);
        batch.class_at[size] = static_cast<uint8_t>(c);
        batch.ordinal_in_word[size] = static_cast<uint8_t>(*ordinal - start - before_word[word]);
        batch.step[size] = *step;
        ahead.next_line();
        if (HWY_UNLIKELY(++size == kBatch) && !place()) return {kOutOfRange, 0};
      }
    }
    classes[c] = {ordinal, step, end};
  }
  if (!place()) return {kOutOfRange, 0};
  return {count, remainder};
}
