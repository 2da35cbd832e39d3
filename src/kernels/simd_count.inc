// A histogram of bytes. Included by simd.cc once per target.

HWY_INLINE uint8_t largest_of(hn::Vec<U8> vector) {
  uint8_t lanes[kVectorBytes];
  hn::StoreU(vector, U8(), lanes);
  return *std::ranges::max_element(lanes);
}

/// Counts the 16 values from the largest down in registers, and any smaller values one by one.
void count_run(const uint8_t* bytes, size_t vectors, ByteCounts& counts) noexcept {
  constexpr unsigned kWindow = 16;
  const U8 d;
  auto largest = hn::Zero(d);
  for (size_t i = 0; i < vectors; ++i)
    largest = hn::Max(largest, hn::LoadU(d, bytes + i * kVectorBytes));
  const unsigned lowest = std::max<unsigned>(largest_of(largest), kWindow - 1) - (kWindow - 1);

  hn::Vec<U8> sums[kWindow];
  for (auto& sum : sums) sum = hn::Zero(d);
  for (const uint8_t* at = bytes; at != bytes + vectors * kVectorBytes; at += kVectorBytes) {
    const auto vector = hn::LoadU(d, at);
#pragma GCC unroll 16
    for (unsigned j = 0; j < kWindow; ++j) {
      sums[j] = hn::Sub(sums[j], hn::VecFromMask(d, hn::Eq(vector, hn::Set(d, lowest + j))));
    }
    if (hn::AllTrue(d, hn::Eq(hn::Max(vector, hn::Set(d, lowest)), vector))) continue;
    for (size_t i = 0; i < kVectorBytes; ++i) {
      if (at[i] < lowest) ++counts[at[i]];
    }
  }
  const hn::Repartition<uint64_t, U8> wide;
  for (unsigned j = 0; j < kWindow; ++j) {
    counts[lowest + j] += hn::GetLane(hn::SumOfLanes(wide, hn::SumsOf8(sums[j])));
  }
}

void count_bytes(ByteView bytes, ByteCounts& counts) noexcept {
  // The sums have 8-bit lanes, which would overflow after more vectors.
  constexpr size_t kMaxVectors = 255;
  while (const size_t vectors = std::min(kMaxVectors, bytes.size() / kVectorBytes)) {
    count_run(bytes.data(), vectors, counts);
    bytes = bytes.subspan(vectors * kVectorBytes);
  }
  reference().count_bytes(bytes, counts);
}
