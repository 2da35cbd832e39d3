#include "codec/huffman_frame.h"

#include <gmock/gmock.h>

#include <numeric>

#include "base/compress.h"
#include "support/noise.h"

namespace weightpulse::test {
namespace {

Bytes drawn(size_t size, const std::vector<double>& odds, Random& random) {
  std::discrete_distribution<int> values(odds.begin(), odds.end());
  Bytes bytes(size);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(values(random));
  return bytes;
}

TEST(HuffmanFrame, IsReadByZstdWhateverTheValues) {
  Random random(1);
  Buffer<uint8_t> frame;
  int written = 0;
  for (int round = 0; round < 600; ++round) {
    std::vector<double> odds(256);
    const double skew = std::exp2(static_cast<double>(random() % 7)) - 1;
    for (uint64_t i = 0, count = 4 + random() % (round % 2 == 0 ? 12 : 900); i < count; ++i)
      odds[random() % (round % 3 == 0 ? 8 : 256)] = std::pow(double(random() % 999 + 1), skew);
    const size_t size = round % 5 == 0 ? 65536 : 16384 + random() % 4096;
    Bytes bytes = drawn(size, odds, random);
    // The sample is likely to miss these.
    for (const size_t at : {size_t{9}, size - 1}) bytes[at] = static_cast<uint8_t>(random());
    if (!write_huffman_frame(bytes, frame)) continue;
    ++written;
    Bytes decoded(size);
    Compressor().decompress(frame, decoded);
    ASSERT_TRUE(decoded == bytes) << round;
    ASSERT_LT(frame.size(), size);
  }
  EXPECT_GT(written, 200);
}

TEST(HuffmanFrame, IsAsShortAsZstdsOwnForPairsOfExponents) {
  Random random(2);
  std::normal_distribution<float> weights;
  const auto depth = [&] { return std::min(2 - std::ilogb(weights(random)), 15); };
  Bytes pairs(65536);
  for (uint8_t& pair : pairs) pair = static_cast<uint8_t>(depth() | depth() << 4);
  Buffer<uint8_t> frame;
  ASSERT_TRUE(write_huffman_frame(pairs, frame));
  EXPECT_LT(frame.size(), Compressor().compress(pairs, Compressor::Mode::kNoise).size() * 1.005);
}

TEST(HuffmanFrame, LeavesRunsNoiseAndOtherSizesToZstd) {
  Random random(3);
  Buffer<uint8_t> frame;
  EXPECT_FALSE(write_huffman_frame(Bytes(65536, 7), frame));
  EXPECT_FALSE(write_huffman_frame(noise(65536, random), frame));
  const std::vector<double> odds(20, 1);
  EXPECT_FALSE(write_huffman_frame(drawn(16383, odds, random), frame));
  EXPECT_FALSE(write_huffman_frame(drawn(65537, odds, random), frame));
}

}  // namespace
}  // namespace weightpulse::test
