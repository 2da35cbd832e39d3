#include "kernels/kernels.h"

#include <gmock/gmock.h>

#include <optional>

#include "base/buffer.h"
#include "kernels/crc.h"
#include "support/noise.h"

namespace weightpulse::kernels {
namespace {

using test::noise;
using test::Random;

constexpr std::array<size_t, 13> kLengths = {1,   2,    63,   64,   65,    255,  256,
                                             257, 2047, 2049, 4097, 32767, 32768};

class EveryTarget : public testing::TestWithParam<size_t> {
 protected:
  static const Kernels& target() { return available()[GetParam()]; }
  Random random{7};
};

INSTANTIATE_TEST_SUITE_P(Kernels, EveryTarget, testing::Range<size_t>(0, available().size()),
                         [](const auto& tested) {
                           std::string name(available()[tested.param].name);
                           std::erase(name, '-');
                           return name;
                         });

/// Everything that the comparing kernels say about a block.
struct Comparison {
  std::vector<uint16_t> at = std::vector<uint16_t>(kBlockLanes);
  Bytes values = Bytes(4 * kBlockLanes);
  std::array<std::vector<uint32_t>, kClasses> ordinals;
  std::array<std::vector<int32_t>, kClasses> steps;
  size_t count = 0;
  uint64_t remainder = 0;
  uint64_t change = 0;

  Found found() { return {at.data(), values.data()}; }
  ClassCursors cursors() {
    ClassCursors all = {};
    for (size_t c = 0; c < kClasses; ++c) {
      ordinals[c].resize(kBlockLanes + kStretch, kNoOrdinal);
      steps[c].resize(kBlockLanes);
      all[c] = {ordinals[c].data(), steps[c].data(), static_cast<uint32_t>(1000 * c)};
    }
    return all;
  }
  bool operator==(const Comparison&) const = default;
};

using ByClass = decltype(LaneKernels::compare_by_class);

/// With a null `by_class`, it uses `compare`.
Comparison compare_with(const LaneKernels& lanes, unsigned width, Block old, const uint8_t* fresh,
                        ClassRule rule, ByClass by_class) {
  Comparison result;
  ClassCursors cursors = result.cursors();
  const auto index = std::make_unique<ClassIndex>();
  const Scanned scanned = by_class != nullptr
                              ? by_class(old, fresh, result.found(), rule, cursors, *index)
                              : lanes.compare(old, fresh, result.found());
  result.count = scanned.count;
  result.remainder = scanned.remainder;
  result.change = lanes.remainder_change(old, result.found(), scanned.count);
  // What lies past the end of a list is scratch.
  result.at.resize(scanned.count);
  result.values.resize(scanned.count * width);
  for (size_t c = 0; c < kClasses; ++c) {
    result.ordinals[c].resize(cursors[c].ordinal - result.ordinals[c].data());
    result.steps[c].resize(cursors[c].step - result.steps[c].data());
  }
  return result;
}

void check_block(const Kernels& target, unsigned width, ClassRule rule, ByteView before,
                 ByteView after) {
  const Block old = {before.data(), before.size() / width};
  const LaneKernels& lanes = target.lanes(width);
  const LaneKernels& plain = reference().lanes(width);
  ASSERT_TRUE(compare_with(lanes, width, old, after.data(), rule, nullptr) ==
              compare_with(plain, width, old, after.data(), rule, nullptr));
  Comparison by_class = compare_with(plain, width, old, after.data(), rule, plain.compare_by_class);
  ASSERT_EQ(by_class.remainder ^ by_class.change, crc::extend(0, before));
  for (const ByClass kernel : {lanes.compare_by_class, lanes.compare_dense})
    ASSERT_TRUE(by_class == compare_with(lanes, width, old, after.data(), rule, kernel));

  for (const auto locate : {lanes.locate, lanes.locate_dense}) {
    Comparison located;
    ClassCursors cursors = by_class.cursors();
    const Scanned scanned =
        locate(old, located.found(), rule, cursors, *std::make_unique<ClassIndex>());
    ASSERT_EQ(scanned.count, by_class.count);
    ASSERT_EQ(scanned.remainder, crc::extend(0, before));
    ASSERT_EQ(lanes.remainder_change(old, located.found(), scanned.count), by_class.change);
    Bytes patched(before.begin(), before.end());
    for (size_t i = 0; i < scanned.count; ++i) {
      std::copy_n(&located.values[i * width], width, &patched[size_t{located.at[i]} * width]);
    }
    ASSERT_TRUE(std::ranges::equal(patched, after));
  }
}

TEST_P(EveryTarget, ComparesOrdinalsAndLocatesAsTheReferenceDoes) {
  const std::vector<std::pair<unsigned, ClassRule>> kinds = {
      {1, {4, 15}}, {1, {5, 24}}, {2, {5, 31}}, {2, {8, 130}}, {4, {8, 15}}, {4, {8, 255}}};
  for (const auto& [width, rule] : kinds) {
    for (const size_t lanes : kLengths) {
      for (const unsigned one_in : {1, 2, 7, 300, 1 << 30}) {
        SCOPED_TRACE(testing::Message()
                     << width << " bytes, " << lanes << " lanes, one in " << one_in);
        const size_t skew = random() % 4;
        Bytes before = noise(skew + lanes * width, random);
        // A block of one class fills the 16-bit counts to the brim.
        if (one_in == 7 && rule.top != 130) std::ranges::fill(before, 0);
        Bytes after = before;
        for (uint8_t& byte : after) byte ^= random() % one_in == 0 ? 1 << random() % 8 : 0;
        check_block(target(), width, rule, ByteView(before).subspan(skew),
                    ByteView(after).subspan(skew));
      }
    }
  }
}

TEST_P(EveryTarget, NeverLocatesAChangePastTheLastLane) {
  const Bytes before(200, 0x7F);
  for (const auto locate : {target().lanes(2).locate, target().lanes(2).locate_dense}) {
    Comparison lists;
    ClassCursors cursors = lists.cursors();
    lists.ordinals[0][0] = 100;
    const size_t count = locate({before.data(), 100}, lists.found(), {8, 130}, cursors,
                                *std::make_unique<ClassIndex>())
                             .count;
    EXPECT_TRUE(count == kOutOfRange || (count == 0 && *cursors[0].ordinal == 100));
  }
}

TEST_P(EveryTarget, HashesAsTheReferenceDoes) {
  const Bytes bytes = noise(70'000, random);
  for (size_t size = 0; size < 69'000; size += 1 + size / 40) {
    const ByteView part = ByteView(bytes).subspan(size % 61, size);
    ASSERT_EQ(target().remainder(part), crc::extend(0, part)) << size;
  }
}

TEST_P(EveryTarget, CastsAsTheReferenceDoes) {
  std::vector<uint32_t> values;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low :
         {0x0, 0x1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF}) {
      values.push_back(high << 16 | low);
    }
  }
  for (const auto cast : {&Kernels::to_bf16, &Kernels::to_f16}) {
    const size_t count = values.size() - 5;
    Bytes got(2 * count + 1);
    Bytes wanted(got.size());
    (target().*cast)(reinterpret_cast<const uint8_t*>(values.data()), count, &got[1]);
    (reference().*cast)(reinterpret_cast<const uint8_t*>(values.data()), count, &wanted[1]);
    EXPECT_TRUE(got == wanted);
  }
}

TEST_P(EveryTarget, SplitsAndJoinsAsTheReferenceDoes) {
  for (const unsigned width : {1, 2, 4}) {
    for (const size_t count : kLengths) {
      for (const unsigned rotate : {0, 1}) {
        const Bytes lanes = noise(count * width, random);
        Bytes planes(lanes.size());
        Bytes wanted(lanes.size());
        target().lanes(width).split(lanes.data(), count, rotate, planes.data());
        reference().lanes(width).split(lanes.data(), count, rotate, wanted.data());
        ASSERT_TRUE(planes == wanted);
        std::array<const uint8_t*, 4> starts = {};
        for (size_t k = 0; k < width; ++k) starts[k] = &planes[k * count];
        target().lanes(width).join(starts.data(), count, rotate, wanted.data());
        ASSERT_TRUE(wanted == lanes);
      }
    }
  }
}

TEST_P(EveryTarget, CountsBytesAsTheReferenceDoes) {
  for (const size_t length : kLengths) {
    for (const unsigned spread : {1, 9, 40, 256}) {
      Bytes bytes = noise(length + 1, random);
      for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(250 + byte % spread);
      ByteCounts expected = {7};
      ByteCounts actual = expected;
      for (const uint8_t byte : ByteView(bytes).subspan(1)) ++expected[byte];
      target().count_bytes(ByteView(bytes).subspan(1), actual);
      EXPECT_EQ(actual, expected);
    }
  }
}

TEST_P(EveryTarget, FindsEveryValueThatOccurs) {
  for (const size_t length : kLengths) {
    Bytes bytes = noise(length, random);
    for (uint8_t& byte : bytes) byte |= static_cast<uint8_t>(random() & random() & random()) | 8;
    ByteSet set;
    set.add(3);
    target().find_values(bytes, set);
    for (unsigned value = 0; value < 256; ++value)
      EXPECT_EQ(set.has(value), value == 3 || std::ranges::count(bytes, value) != 0) << value;
  }
}

TEST_P(EveryTarget, PairsExponentsAsTheReferenceDoes) {
  for (const size_t length : kLengths) {
    for (const unsigned spread : {1, 15, 17, 256}) {
      Bytes plane = noise(2 * length, random);
      for (uint8_t& exponent : plane) exponent = static_cast<uint8_t>(100 + exponent % spread);
      const auto pair_with = [&](const Kernels& kernels) {
        Bytes pairs(length);
        Bytes outliers(plane.size());
        const Paired paired = kernels.pair_exponents(plane, pairs.data(), outliers.data());
        outliers.resize(paired.outliers);
        return std::tuple(paired.top, pairs, outliers);
      };
      EXPECT_EQ(pair_with(target()), pair_with(reference()));
    }
  }
}

TEST_P(EveryTarget, PacksCodesAsTheReferenceDoes) {
  for (const size_t length : kLengths) {
    for (const auto& [shortest, longest] : {std::pair(2U, 2U), {2U, 11U}, {11U, 11U}}) {
      Codes codes = {};
      for (uint16_t& code : codes) {
        const unsigned bits = shortest + random() % (longest - shortest + 1);
        code = bits << kLengthShift | random() % (1U << bits);
      }
      const Bytes symbols = noise(length, random);
      const auto pack_with = [&](const Kernels& kernels) {
        Bytes bytes(2 * length + 64);
        const BitCursor end = kernels.pack_codes(symbols, codes, {bytes.data(), 5, 3});
        return std::tuple(Bytes(bytes.data(), end.next), end.pending, end.used);
      };
      EXPECT_EQ(pack_with(target()), pack_with(reference()));
    }
  }
}

TEST(Crc, IsCrc64NvmeAndJoinsAcrossRanges) {
  EXPECT_EQ(crc::of(as_bytes("123456789")), 0xAE8B14860A799888);
  EXPECT_EQ(crc::join(crc::extend(0, as_bytes("1234")), crc::extend(0, as_bytes("56789")), 5),
            crc::extend(0, as_bytes("123456789")));
}

TEST(Cast, KeepsTheSignAndPayloadOfANanAndQuietsIt) {
  const std::array<uint32_t, 3> nans = {0x7F800001, 0xFFA50000, 0x7FFFFFFF};
  std::array<uint16_t, 3> out = {};
  reference().to_bf16(reinterpret_cast<const uint8_t*>(nans.data()), 3,
                      reinterpret_cast<uint8_t*>(out.data()));
  EXPECT_THAT(out, testing::ElementsAre(0x7FC0, 0xFFE5, 0x7FFF));
  reference().to_f16(reinterpret_cast<const uint8_t*>(nans.data()), 3,
                     reinterpret_cast<uint8_t*>(out.data()));
  EXPECT_THAT(out, testing::ElementsAre(0x7E00, 0xFF28, 0x7FFF));
}

}  // namespace
}  // namespace weightpulse::kernels
