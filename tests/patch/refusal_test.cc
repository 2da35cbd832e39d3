#include "support/model.h"
#include "support/reseal.h"

namespace weightpulse::test {
namespace {

class Refusal : public testing::TestWithParam<Codec> {
 protected:
  Refusal() {
    before.add("z.counts", DType::kI32, {500});
    after = trainer.step();
    after.add("z.counts", DType::kI32, {500})[40] = 1;
  }
  Patch patch() const { return diff(before.view(), after.view(), {GetParam()}); }

  static void expect_refused(const Patch& bad, Model held, const std::string& pattern) {
    const Model original = held;
    EXPECT_ERROR(weightpulse::apply(bad, held.target()), pattern);
    EXPECT_EQ(held, original);
  }

  Patch resealed(const std::function<void(Index&, std::vector<Bytes>&)>& alter) const {
    return Patch::from_bytes(reseal(patch(), alter));
  }

  Trainer trainer;
  Model before = trainer.model();
  Model after;
};

INSTANTIATE_TEST_SUITE_P(Codecs, Refusal, testing::Values(Codec::kRelative, Codec::kAbsolute));

TEST_P(Refusal, AWrongBase) {
  expect_refused(patch(), scrambled(before, 1), "BaseMismatch.*needs weights");
  expect_refused(patch(), after, "BaseMismatch.*already its result");
  Model flipped = before;
  flipped["frozen"][7] ^= 1;
  expect_refused(patch(), flipped, "BaseMismatch.*tensor \"frozen\" differs");
  Model swapped = before;
  std::ranges::rotate(swapped["layer.weight"], swapped["layer.weight"].begin() + 20'000);
  expect_refused(patch(), swapped, "BaseMismatch");
}

TEST_P(Refusal, AChangedSetOfTensors) {
  const std::vector<std::pair<std::function<void(Model&)>, std::string>> changes = {
      {[](Model& m) { m.add("more", DType::kU8, {1}); }, "extra: \"more\""},
      {[](Model& m) { m.tensors.erase("frozen"); }, "missing: \"frozen\""},
      {[](Model& m) { m.tensors["layer.weight"].shape = {100, 200}; },
       "is BF16.100, 200., not BF16.200, 100."},
      {[](Model& m) { m.tensors["layer.weight"].dtype = DType::kF16; }, "is F16"},
  };
  for (const auto& change : changes) {
    Model other = before;
    change.first(other);
    expect_refused(patch(), other, "SchemaMismatch.*" + change.second);
    expect_refused(anchor(before.view()), other, "SchemaMismatch.*" + change.second);
    EXPECT_ERROR(diff(before.view(), other.view()), "SchemaMismatch.*" + change.second);
  }
}

TEST_P(Refusal, AnyChangedByteAndAnyTruncation) {
  const Bytes good = patch().blob().read_all();
  for (size_t i = 0; i < good.size(); ++i) {
    Bytes bad = good;
    bad[i] ^= 1 << i % 8;
    EXPECT_ERROR(Patch::from_bytes(bad),
                 i == 6 || i == 7 ? "UnsupportedFormat.*upgrade" : "CorruptData")
        << i;
    bad = good;
    bad.resize(i);
    EXPECT_ERROR(Patch::from_bytes(bad), "CorruptData") << i;
  }
}

TEST_P(Refusal, DamageBehindGoodChecksums) {
  Random random(11);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    const Patch bad = resealed([&](Index&, std::vector<Bytes>& segments) {
      Bytes& bytes = segments[random() % segments.size()];
      bytes[random() % bytes.size()] ^= 1 << random() % 8;
      if (round % 10 == 0) bytes.resize(1 + random() % bytes.size());
    });
    Model held = before;
    const std::string error = error_of([&] { weightpulse::apply(bad, held.target()); });
    // A few bits of a zstd frame mean nothing.
    ASSERT_EQ(held, error == "no error" ? after : before);
    if (error != "no error") {
      ASSERT_THAT(error, testing::ContainsRegex("CorruptData.*tensor"));
    }
    refused += error != "no error" ? 1 : 0;
  }
  EXPECT_GT(refused, 1900);
}

TEST_P(Refusal, AMissingSegmentOrTensorList) {
  expect_refused(resealed([](Index& index, auto&) { index.segments.pop_back(); }), before,
                 "CorruptData.*z.counts.*target digest");
  const auto drop_tensors = [](Index& index, auto&) {
    index.segments.clear();
    index.schema.clear();
  };
  EXPECT_ERROR(resealed(drop_tensors), "CorruptData.*list of tensors");
  EXPECT_ERROR(resealed([](Index& index, auto&) { index.base.reset(); }),
               "CorruptData.*incomplete");
  EXPECT_ERROR(resealed([](Index& index, auto&) { index.segments.back().range.offset = 4000; }),
               "CorruptData.*past its end");
}

TEST_P(Refusal, DoesNotHitACellThatTwoWritersShare) {
  const Patch split = resealed([&](Index& index, std::vector<Bytes>& segments) {
    const size_t tensor = index.segments[0].range.tensor;
    index.segments.erase(index.segments.begin());
    segments.erase(segments.begin());
    for (const Cell range : {Cell{tensor, 15'002, 24'998}, Cell{tensor, 0, 15'002}}) {
      SegmentCoder coder;
      const EncodedSegment part = coder.encode(
          ByteView(before["layer.weight"]).subspan(range.offset, range.size),
          {&after["layer.weight"][range.offset], range.size}, DType::kBF16, GetParam());
      index.segments.insert(index.segments.begin(), {range, part.coding});
      segments.emplace(segments.begin(), part.bytes.begin(), part.bytes.end());
    }
  });
  weightpulse::apply(split, before.target());
  EXPECT_EQ(before, after);
}

}  // namespace
}  // namespace weightpulse::test
