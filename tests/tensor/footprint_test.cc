#include "support/model.h"
#include "tensor/overlap.h"

namespace weightpulse::test {
namespace {

std::vector<uint64_t> addresses_of(const Footprint& footprint) {
  std::vector<uint64_t> all;
  all.reserve(footprint.run);
  for (uint64_t i = 0; i < footprint.run; ++i) all.push_back(footprint.start + i);
  for (const auto& [size, stride] : footprint.axes) {
    for (const uint64_t address : std::exchange(all, {})) {
      for (uint64_t i = 0; i < size; ++i) all.push_back(address + i * stride);
    }
  }
  return all;
}

TEST(Footprints, OverlapExactlyWhenAnAddressIsTakenTwice) {
  Random random(1);
  int overlapping = 0;
  constexpr int kRounds = 20'000;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<Footprint> all;
    std::multiset<uint64_t> taken;
    while (all.size() < 1 + round % 3U) {
      std::vector<uint64_t> shape(random() % 4);
      std::vector<uint64_t> strides(shape.size());
      for (uint64_t& size : shape) size = 1 + random() % 4;
      for (uint64_t& stride : strides) stride = random() % 30;
      all.push_back(Footprint::of(nullptr, {{}, {}, shape, nullptr, strides}, 1 << random() % 3));
      all.back().start = random() % 40;
      for (const uint64_t address : addresses_of(all.back())) taken.insert(address);
    }
    const bool expected = std::ranges::adjacent_find(taken) != taken.end();
    ASSERT_EQ(find_overlap(all).has_value(), expected) << round;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_NEAR(overlapping, kRounds / 2.0, kRounds / 4.0);
}

TEST(Footprints, LargeInterleavedOnesAreToldApart) {
  const std::vector<uint64_t> shape = {128, 14'336, 4096};
  const std::vector<uint64_t> strides = {uint64_t{14'336} * 8192, 8192, 2};
  const auto at = [&](uint64_t start, const void* space = nullptr) {
    Footprint footprint = Footprint::of(space, {{}, {}, shape, nullptr, strides}, 2);
    footprint.start = start;
    return footprint;
  };
  EXPECT_FALSE(find_overlap(std::array{at(0), at(2)}));
  EXPECT_TRUE(find_overlap(std::array{at(0), at(3)}));
  EXPECT_FALSE(find_overlap(std::array{at(0), at(0, &shape)}));
}

}  // namespace
}  // namespace weightpulse::test
