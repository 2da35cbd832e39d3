// CRC remainders by carry-less multiplication. Included by simd.cc once per target.

// Below AVX3_DL, x86 multiplies 128 bits at a time whatever the vector's size.
#if HWY_TARGET <= HWY_AVX3_DL
using FoldTag = hn::ScalableTag<uint64_t>;
#else
using FoldTag = hn::FixedTag<uint64_t, 2>;
#endif

/// Keeps 128 bytes that have the same remainder as everything added so far.
class Folder {
 public:
  static constexpr size_t kBytes = 128;

  HWY_INLINE Folder() {
    // A carry-less product of reflected values is one power of x too high.
    alignas(16) static constexpr uint64_t kFactors[2] = {crc::x_to_the(8 * kBytes + 63),
                                                         crc::x_to_the(8 * kBytes - 1)};
    factors_ = hn::LoadDup128(FoldTag(), kFactors);
    for (auto& sum : sums_) sum = hn::Zero(FoldTag());
  }

  HWY_INLINE void add(const uint8_t* bytes) {
    WEIGHTPULSE_UNROLL
    for (size_t i = 0; i < kVectors; ++i) {
      const auto next = load_vector(FoldTag(), bytes + i * kVectorBytes);
      sums_[i] = hn::Xor(hn::Xor(hn::CLMulLower(sums_[i], factors_), next),
                         hn::CLMulUpper(sums_[i], factors_));
    }
  }

  /// The remainder of everything added, followed by `tail`.
  HWY_INLINE uint64_t finish(ByteView tail) const {
    alignas(64) uint8_t folded[kBytes];
    WEIGHTPULSE_UNROLL
    for (size_t i = 0; i < kVectors; ++i) {
      store_vector(sums_[i], FoldTag(), folded + i * kVectorBytes);
    }
    return crc::extend(crc::extend(0, folded), tail);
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

/// Counts 64-byte rows and their eight columns back from the end of the block. One multiplication
/// carries a change to the same column of the last row.
template <typename T>
uint64_t remainder_change(const Block& before, Found found, size_t count) noexcept {
  const hn::FixedTag<uint64_t, 2> d;
  alignas(16) uint64_t columns[8][2] = {};
  const uint8_t* data = before.data;
  const size_t last = (before.lanes - 1) * sizeof(T);
  for (size_t i = 0; i < count; ++i) {
    const size_t offset = found.at[i] * sizeof(T);
    const size_t behind = last - offset;
    const uint64_t flips = load<T>(data + offset) ^ load<T>(found.values + i * sizeof(T));
    const uint64_t word = flips << (64 - 8 * sizeof(T)) >> (behind % 8 * 8);
    const auto product =
        hn::CLMulLower(hn::Set(d, word), hn::Set(d, kRowFactors[behind / 64]));
    uint64_t* column = columns[behind / 8 % 8];
    hn::Store(hn::Xor(hn::Load(d, column), product), d, column);
  }
  uint64_t words[9] = {};
  for (size_t column = 0; column < 8; ++column) {
    words[7 - column] ^= columns[column][0];
    words[8 - column] ^= columns[column][1];
  }
  return crc::extend(0, {reinterpret_cast<const uint8_t*>(words), sizeof(words)});
}
