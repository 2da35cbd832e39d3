#include "fuzz/targets.h"

namespace weightpulse::test {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndSurviveChangesToThem) {
  const std::multimap<std::string, Bytes> seeds = fuzz_seeds();
  Random random(1);
  for (const FuzzTarget& target : fuzz_targets()) {
    SCOPED_TRACE(target.name);
    const auto [first, last] = seeds.equal_range(target.name);
    ASSERT_NE(first, last);
    for (auto seed = first; seed != last; ++seed) {
      EXPECT_EQ(error_of([&] { target.run(seed->second); }), "no error");
      for (int i = 0; i < 50; ++i) {
        Bytes input = seed->second;
        input[random() % input.size()] = static_cast<uint8_t>(random());
        EXPECT_NO_THROW(error_of([&] { target.run(input); }));
      }
    }
  }
}

}  // namespace
}  // namespace weightpulse::test
