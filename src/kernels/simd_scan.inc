// One pass over a block that compares, classifies and hashes. Included by simd.cc once per target.

/// Asks for the upcoming memory a line at a time.
template <size_t Streams>
class Ahead {
 public:
  HWY_INLINE explicit Ahead(const Block& block) {
    for (size_t s = 0; s < Streams; ++s) {
      streams_[s] = block.upcoming[s] != nullptr ? block.upcoming[s] : block.data;
    }
  }

  HWY_INLINE void fetch(size_t lines) {
    WEIGHTPULSE_UNROLL
    for (size_t line = 0; line < lines; ++line, offset_ += kLine) {
      WEIGHTPULSE_UNROLL
      for (const uint8_t* stream : streams_) prefetch(stream, offset_);
    }
  }

 private:
  const uint8_t* streams_[Streams];
  size_t offset_ = 0;
};

/// One bit for each of 64 lanes that differs.
template <typename T>
HWY_INLINE uint64_t differing(const uint8_t* before, const uint8_t* after) {
  const hn::ScalableTag<T> d;
  uint64_t bits = 0;
  WEIGHTPULSE_UNROLL
  for (size_t lane = 0; lane < 64; lane += hn::MaxLanes(d)) {
    const auto same = hn::Eq(load_vector(d, before + lane * sizeof(T)), load_vector(d, after + lane * sizeof(T)));
    uint64_t part = 0;
    hn::StoreMaskBits(d, same, reinterpret_cast<uint8_t*>(&part));
    bits |= part << lane;
  }
  return ~bits;
}

/// Appends `first` plus the position of each set bit. Writing a few positions whether or not
/// they exist avoids a branch that could not be predicted.
HWY_INLINE uint16_t* append_positions(uint64_t bits, size_t first, uint16_t* at) {
  constexpr size_t kBatch = 3;
  uint16_t* const end = at + hwy::PopCount(bits);
  do {
    WEIGHTPULSE_UNROLL
    for (size_t i = 0; i < kBatch; ++i, bits &= bits - 1) {
      at[i] = static_cast<uint16_t>(first + std::countr_zero(bits));
    }
    at += kBatch;
  } while (HWY_UNLIKELY(at < end));
  return end;
}

constexpr size_t kQuadLanes = 256;

/// Hashes `after`. With `Compare` it lists the lanes that differ from `before`, and with
/// `Classify` it writes the class planes of `before`.
template <typename T, bool Compare, bool Classify>
class Scanner {
 public:
  HWY_INLINE Scanner(uint16_t* at, ClassRule rule, ClassIndex* index)
      : classifier_(rule), index_(index), first_(at), at_(at) {}

  template <typename Ahead>
  HWY_INLINE Scanned run(const Block& block, const uint8_t* after, Ahead& ahead) {
    const uint8_t* before = block.data;
    const size_t quads = block.lanes / kQuadLanes;
    Folder folder;
    for (size_t quad = 0; quad < quads; ++quad, before += kQuadBytes, after += kQuadBytes) {
      ahead.fetch(Classify ? kQuadBytes / kLine / 2 : kQuadBytes / kLine);
      scan_quad(before, after, quad);
      WEIGHTPULSE_UNROLL
      for (size_t i = 0; i < kQuadBytes; i += Folder::kBytes) folder.add(after + i);
    }
    const size_t tail = block.lanes % kQuadLanes * sizeof(T);
    if (tail != 0) {
      uint8_t padded[2][kQuadBytes] = {};
      std::copy_n(before, tail, padded[0]);
      std::copy_n(after, tail, padded[1]);
      scan_quad(padded[0], padded[1], quads);
    }
    return {static_cast<size_t>(at_ - first_), folder.finish({after, tail})};
  }

 private:
  static constexpr size_t kQuadBytes = kQuadLanes * sizeof(T);

  HWY_INLINE void scan_quad(const uint8_t* before, const uint8_t* after, size_t quad) {
    WEIGHTPULSE_UNROLL
    for (size_t part = 0; part < 4; ++part) {
      const size_t offset = part * 64 * sizeof(T);
      if constexpr (Compare) {
        const uint64_t bits = differing<T>(before + offset, after + offset);
        at_ = append_positions(bits, quad * kQuadLanes + part * 64, at_);
      }
      if constexpr (Classify) classifier_.classify<T>(before + offset, quad, part, *index_);
    }
  }

  Classifier classifier_;
  ClassIndex* index_;
  uint16_t* first_;
  uint16_t* at_;
};

template <typename T, size_t Streams>
Scanned compare_with(const Block& before, const uint8_t* after, Found found) noexcept {
  Ahead<Streams> ahead(before);
  const Scanned scanned = Scanner<T, true, false>(found.at, {8, 0}, nullptr).run(before, after, ahead);
  for (size_t i = 0; i < scanned.count; ++i) {
    store(found.values + i * sizeof(T), load<T>(after + found.at[i] * sizeof(T)));
  }
  return scanned;
}

template <typename T>
Scanned compare(const Block& before, const uint8_t* after, Found found) noexcept {
  return before.upcoming[2] != nullptr ? compare_with<T, 3>(before, after, found)
                                       : compare_with<T, 2>(before, after, found);
}

template <typename T, size_t Streams>
Scanned compare_ranked_with(const Block& before, const uint8_t* after, Found found, ClassRule rule,
                            ClassCursors& classes, ClassIndex& index) noexcept {
  Ahead<Streams> ahead(before);
  const Scanned scanned = Scanner<T, true, true>(found.at, rule, &index).run(before, after, ahead);
  count_members(index, divide_up(before.lanes, kQuadLanes), ahead);
  const uint8_t* data = before.data;
  for (size_t i = 0; i < scanned.count; ++i) {
    if (i < kFetchingChanges) ahead.fetch(1);
    const size_t at = found.at[i];
    const T old = load<T>(data + at * sizeof(T));
    const T value = load<T>(after + at * sizeof(T));
    store(found.values + i * sizeof(T), value);
    const size_t c = class_of(old, rule);
    ClassCursor& cursor = classes[c];
    *cursor.rank++ = cursor.members + rank_in_block(index, c, at);
    *cursor.step++ = step_between(old, value);
  }
  for (size_t c = 0; c < kClasses; ++c) classes[c].members += index.members[c];
  return scanned;
}

template <typename T>
Scanned compare_ranked(const Block& before, const uint8_t* after, Found found, ClassRule rule,
                       ClassCursors& classes, ClassIndex& index) noexcept {
  return before.upcoming[2] != nullptr
             ? compare_ranked_with<T, 3>(before, after, found, rule, classes, index)
             : compare_ranked_with<T, 2>(before, after, found, rule, classes, index);
}

template <typename T>
Scanned locate(const Block& before, Found found, ClassRule rule, ClassCursors& classes,
               ClassIndex& index) noexcept {
  Ahead<1> ahead(before);
  const uint8_t* data = before.data;
  const size_t lanes = before.lanes;
  const Scanned scanned = Scanner<T, false, true>(nullptr, rule, &index).run(before, data, ahead);
  index_groups(index, count_members(index, divide_up(lanes, kQuadLanes), ahead));
  size_t count = 0;
  for (size_t c = 0; c < kClasses; ++c) {
    ClassCursor cursor = classes[c];
    const uint32_t end = cursor.members + index.members[c];
    for (; *cursor.rank < end; ++cursor.rank, ++cursor.step, ++count) {
      if (count < kFetchingChanges) ahead.fetch(1);
      const size_t at = position_in_block(index, c, *cursor.rank - cursor.members);
      if (HWY_UNLIKELY(at >= lanes)) return {kOutOfRange, 0};
      found.at[count] = static_cast<uint16_t>(at);
      store(found.values + count * sizeof(T), take_step(load<T>(data + at * sizeof(T)), *cursor.step));
    }
    cursor.members = end;
    classes[c] = cursor;
  }
  return {count, scanned.remainder};
}
