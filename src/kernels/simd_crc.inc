// CRC remainders by carry-less multiplication. Included by simd.cc once per target.

// Below AVX3_DL, x86 multiplies 128 bits at a time whatever the vector's size.
#if HWY_TARGET <= HWY_AVX3_DL
using FoldTag = hn::ScalableTag<uint64_t>;
#else
using FoldTag = hn::FixedTag<uint64_t, 2>;
#endif

/// The remainder of the XOR of a vector's 16-byte parts.
HWY_INLINE uint64_t remainder_of_sum(hn::Vec<FoldTag> sum) {
  alignas(64) uint64_t words[hn::MaxLanes(FoldTag())];
  hn::Store(sum, FoldTag(), words);
  for (size_t i = 2; i < std::size(words); ++i) words[i % 2] ^= words[i];
  return crc::extend(0, {reinterpret_cast<const uint8_t*>(words), 16});
}

/// Keeps 128 bytes that have the same remainder as everything added so far.
class Folder {
 public:
  static constexpr size_t kBytes = 128;

  HWY_INLINE Folder() {
    factors_ = hn::LoadDup128(FoldTag(), kFoldFactors.data());
    for (auto& sum : sums_) sum = hn::Zero(FoldTag());
  }

  HWY_INLINE void add(const uint8_t* bytes) {
    WEIGHTPULSE_UNROLL
    for (size_t i = 0; i < kVectors; ++i)
      add(i * kVectorBytes, load_vector(FoldTag(), bytes + i * kVectorBytes));
  }

  /// Adds the vector that lies `offset` bytes after a multiple of kBytes.
  HWY_INLINE void add(size_t offset, hn::Vec<FoldTag> next) {
    auto& sum = sums_[offset % kBytes / kVectorBytes];
    sum = hn::Xor(hn::Xor(hn::CLMulLower(sum, factors_), next), hn::CLMulUpper(sum, factors_));
  }

  /// The remainder of everything added, followed by `tail`.
  HWY_INLINE uint64_t finish(ByteView tail) const {
    auto total = hn::Zero(FoldTag());
    WEIGHTPULSE_UNROLL
    for (size_t i = 0; i < kVectors; ++i) {
      const auto factors = hn::LoadU(FoldTag(), &kFoldFactors[2 + i * kVectorBytes / 8]);
      total = hn::Xor(
          total, hn::Xor(hn::CLMulLower(sums_[i], factors), hn::CLMulUpper(sums_[i], factors)));
    }
    return crc::extend(remainder_of_sum(total), tail);
  }

 private:
  static constexpr size_t kVectorBytes = 8 * hn::MaxLanes(FoldTag());
  static constexpr size_t kVectors = kBytes / kVectorBytes;
  hn::Vec<FoldTag> factors_;
  hn::Vec<FoldTag> sums_[kVectors];
};

uint64_t remainder(ByteView bytes) noexcept {
  if (bytes.size() < 2 * Folder::kBytes) return crc::extend(0, bytes);
  Folder folder;
  size_t done = 0;
  for (; done + Folder::kBytes <= bytes.size(); done += Folder::kBytes) {
    prefetch(bytes.data(), done + kReadAhead);
    prefetch(bytes.data(), done + kReadAhead + kLine);
    folder.add(bytes.data() + done);
  }
  return folder.finish(bytes.subspan(done));
}

/// As `remainder_change`, for many changes: hashing a whole block of flipped bits then costs less.
template <typename T>
HWY_NOINLINE uint64_t remainder_of_flips(Block old, Found found, size_t count) {
  T flips[kBlockLanes];
  std::fill_n(flips, old.lanes, 0);
  const auto flip = [&](size_t lane, size_t i) {
    flips[lane] = load<T>(old.data + lane * sizeof(T)) ^ load<T>(found.values + i * sizeof(T));
  };
  for (size_t first = 0; first < count; first += kStretch) {
    if (first + kStretch <= count && is_stretch(found.at + first)) {
      const hn::CappedTag<uint8_t, kStretch * sizeof(T)> d;
      const size_t start = found.at[first] * sizeof(T);
      for (size_t i = 0; i < kStretch * sizeof(T); i += hn::MaxLanes(d)) {
        hn::StoreU(hn::Xor(hn::LoadU(d, old.data + start + i),
                           hn::LoadU(d, found.values + first * sizeof(T) + i)),
                   d, reinterpret_cast<uint8_t*>(flips) + start + i);
      }
    } else {
      for (size_t i = first; i < std::min(count, first + kStretch); ++i) flip(found.at[i], i);
    }
  }
  return remainder({reinterpret_cast<const uint8_t*>(flips), old.lanes * sizeof(T)});
}

/// Numbers 8-byte words from the end of the block. One carry-less product moves each change to the
/// last word, where all changes are summed.
template <typename T>
uint64_t remainder_change(Block old, Found found, size_t count) noexcept {
  if (count > old.lanes / 2) return remainder_of_flips<T>(old, found, count);
  const FoldTag d;
  constexpr size_t kLanes = hn::MaxLanes(FoldTag());
  const uint64_t* factors = word_factors().data();
  const size_t last = (old.lanes - 1) * sizeof(T);
  auto sum = hn::Zero(d);
  for (size_t first = 0; first < count; first += kBatch) {
    const size_t size = std::min(kBatch, count - first);
    const uint16_t* at = found.at + first;
    T before[kBatch];
    alignas(64) uint64_t words[kBatch + kLanes];
    alignas(64) uint64_t moves[kBatch + kLanes];
    for (size_t i = 0; i < size; ++i) {
      before[i] = load<T>(old.data + at[i] * sizeof(T));
      moves[i] = factors[(last - at[i] * sizeof(T)) / 8];
    }
    for (size_t i = 0; i < size; ++i) {
      const uint64_t flips = before[i] ^ load<T>(found.values + (first + i) * sizeof(T));
      words[i] = flips << (64 - 8 * sizeof(T) - (last - at[i] * sizeof(T)) % 8 * 8);
    }
    hn::StoreU(hn::Zero(d), d, words + size);
    hn::StoreU(hn::Zero(d), d, moves + size);
    for (size_t i = 0; i < size; i += kLanes) {
      const auto word = hn::Load(d, words + i);
      const auto move = hn::Load(d, moves + i);
      sum = hn::Xor(sum, hn::Xor(hn::CLMulLower(word, move), hn::CLMulUpper(word, move)));
    }
  }
  return remainder_of_sum(sum);
}
