#include <gmock/gmock.h>

#include "base/buffer.h"
#include "kernels/kernels.h"
#include "support/noise.h"

namespace weightpulse::kernels {
namespace {

std::vector<Format> formats_for(Number weights) {
  std::vector<Format> formats;
  for (const Number scale : {weights, Number::kF32}) {
    formats.push_back({Number::kE4M3, Scaling::kLargest, 8, false, 1, 0, weights, scale});
    formats.push_back({Number::kInteger, Scaling::kLargest, 4, true, 1, 0, weights, scale});
    formats.push_back({Number::kInteger, Scaling::kRange, 8, false, 1, 0, weights, scale});
    formats.push_back({Number::kInteger, Scaling::kRange, 3, true, 1, 0, weights, scale});
    formats.push_back({Number::kE4M3, Scaling::kLargestInF32, 8, false, 1, 0, weights, scale});
  }
  formats.push_back({Number::kE4M3, Scaling::kSettledPower, 8, false, 1, 0, weights, Number::kF32});
  formats.push_back(
      {Number::kE4M3, Scaling::kNearestPower, 8, false, 1, 0, weights, Number::kE8M0});
  formats.push_back({Number::kE2M1, Scaling::kNearestPower, 4, true, 1, 0, weights, Number::kE8M0});
  formats.push_back({Number::kE2M1, Scaling::kPowerAbove, 4, true, 1, 0, weights, Number::kE8M0});
  formats.push_back(
      {Number::kE2M1, Scaling::kUnderGlobal, 4, true, 1, 0, weights, Number::kE4M3, 300});
  return formats;
}

/// The bounds, the stored scales and the codes.
std::vector<uint32_t> quantized(const Kernels& target, const Tile& tile, const Format& format) {
  std::vector<Bounds> bounds(divide_up(tile.columns, format.width));
  std::vector<Scale> scales(bounds.size());
  target.bound(tile, format, bounds.data());
  std::vector<uint32_t> all = {target.scale(bounds, format, scales.data()) ? 1U : 0U};
  for (size_t b = 0; b < bounds.size(); ++b)
    all.insert(all.end(), {bounds[b].below, bounds[b].above, scales[b].stored});
  Bytes codes(tile.rows * tile.columns);
  if (all.front() != 0) target.round(tile, format, scales.data(), codes.data(), tile.columns);
  all.insert(all.end(), codes.begin(), codes.end());
  return all;
}

TEST(Quantizing, EveryTargetEqualsTheReference) {
  test::Random random(3);
  size_t fit = 0;
  for (const Number weights : {Number::kBf16, Number::kF16, Number::kF32}) {
    for (Format format : formats_for(weights)) {
      for (int round = 0; round < 60; ++round) {
        const size_t size = bytes_of(weights);
        const size_t rows = 1 + random() % 5;
        const size_t columns = 1 + random() % 300;
        format.width = std::array{7, 16, 32, 128, 300}[random() % 5];
        // Exponents lie within 16 of a top that covers the whole range, with zeros among them.
        const int top = static_cast<int>(random() % (weights == Number::kF16 ? 40 : 260)) -
                        (weights == Number::kF16 ? 24 : 132);
        Bytes bytes(1 + rows * (columns + 3) * size);
        for (size_t at = 1; at < bytes.size(); at += size) {
          const float unit = static_cast<float>(random() % 4096) / 2048 - 1;
          const float value = std::ldexp(unit, top - static_cast<int>(random() % 16));
          const uint32_t bits = narrowed(bits_of(random() % 9 == 0 ? value * 0 : value), weights);
          std::memcpy(&bytes[at], &bits, size);
        }
        if (round % 20 == 0) std::fill_n(&bytes[1 + random() % columns * size], size, 0xFF);
        const Tile tile = {&bytes[1], (columns + 3) * size, rows, columns};
        const std::vector<uint32_t> expected = quantized(reference(), tile, format);
        if (round % 20 == 0) {
          ASSERT_EQ(expected.front(), 0) << "a NaN went unnoticed";
        }
        fit += expected.front();
        for (const Kernels& target : available())
          ASSERT_EQ(quantized(target, tile, format), expected) << target.name << " " << top;
      }
    }
  }
  EXPECT_GT(fit, 2000);
}

}  // namespace
}  // namespace weightpulse::kernels
