#include "base/buffer.h"
#include "base/pages.h"
#include "codec/integer_list.h"
#include "patch/container.h"
#include "support/model.h"
#include "tensor/dtype.h"

namespace weightpulse::test {
namespace {

class RoundTrip : public testing::TestWithParam<Codec> {
 protected:
  static Patch check(const Model& before, const Model& after) {
    Patch patch =
        Patch::from_bytes(diff(before.view(), after.view(), {GetParam()}).blob().read_all());
    EXPECT_EQ(patch.base(), digest(before.view()));
    EXPECT_EQ(patch.target(), digest(after.view()));
    Model held = before;
    const Update update = prepare(patch, held.target());
    EXPECT_EQ(held, before);
    for (int twice = 0; twice < 2; ++twice) {
      update.commit();
      EXPECT_EQ(held, after);
    }
    return patch;
  }
};

INSTANTIATE_TEST_SUITE_P(Codecs, RoundTrip, testing::Values(Codec::kRelative, Codec::kAbsolute));

/// A patch whose bytes can be taken away.
struct Vanishing final : Blob {
  explicit Vanishing(Bytes all) : bytes(std::move(all)) {}
  uint64_t size() const override { return bytes.size(); }
  void read(uint64_t offset, MutableByteView out) const override {
    if (is_gone) throw IoError("decoded again");
    BlobView(bytes).read(offset, out);
  }
  Bytes bytes;
  bool is_gone = false;
};

TEST(Anchor, IsDecodedOnceOverNearWeightsAndStillOverwritesAnything) {
  Trainer trainer(1'500'000);
  Model held = trainer.model();
  const Model& wanted = trainer.step();
  const auto blob = std::make_shared<Vanishing>(anchor(wanted.view()).blob().read_all());
  const Update update = prepare(open_patch(blob, "the anchor"), held.target());
  blob->is_gone = true;
  update.commit();
  EXPECT_EQ(held, wanted);

  blob->is_gone = false;
  for (auto& [name, tensor] : held.tensors) {
    if (!tensor.bytes.empty()) tensor.bytes.back() ^= 0x10;
  }
  update.commit();
  EXPECT_EQ(held, wanted);
}

/// Counts differing elements bit by bit. For 6-bit types the library counts bytes.
uint64_t count_changed(const Bytes& a, const Bytes& b, unsigned bits) {
  uint64_t count = 0;
  uint64_t last = UINT64_MAX;
  for (size_t i = 0; i < a.size(); ++i) {
    for (unsigned flips = a[i] ^ b[i]; flips != 0; flips &= flips - 1) {
      const uint64_t element = (8 * i + std::countr_zero(flips)) / (bits == 6 ? 8 : bits);
      count += std::exchange(last, element) != element ? 1 : 0;
    }
  }
  return count;
}

TEST_P(RoundTrip, EveryDtypeShapeAndDensity) {
  Random random(5);
  for (uint8_t number = 0; number <= static_cast<uint8_t>(DType::kU64); ++number) {
    const auto dtype = static_cast<DType>(number);
    for (const double density : {0.0, 0.0001, 0.01, 0.3, 0.7, 1.0}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << " at " << density);
      Model before;
      before.add("matrix", dtype, {4, 1 + random() % 20'000});
      before.add("small", dtype, {4 * (1 + random() % 70)});
      before.add("empty", dtype, {3, 0});
      if (traits(dtype).bits >= 8) before.add("scalar", dtype, {});
      before = scrambled(before, random());
      Model after = before;
      uint64_t changed = 0;
      for (auto& [name, tensor] : after.tensors) {
        const size_t stride = std::max(1U, traits(dtype).bits / 8);
        for (size_t i = 0; i < tensor.bytes.size(); i += stride) {
          if (!std::bernoulli_distribution(density)(random)) continue;
          const bool far = random() % 8 == 0;
          tensor.bytes[i + (far ? random() % stride : 0)] +=
              far ? 1 + random() % 255 : 1 - random() % 2 * 2;
        }
        changed += count_changed(before[name], tensor.bytes, traits(dtype).bits);
      }
      EXPECT_EQ(check(before, after).changed(), changed);
      weightpulse::apply(anchor(after.view()), before.target());
      EXPECT_EQ(before, after);
    }
  }
}

TEST_P(RoundTrip, DenseStepsOfEverySizeWhicheverKernelCameBefore) {
  Random random(6);
  for (const DType dtype : {DType::kF8E5M2, DType::kBF16, DType::kF32}) {
    for (const unsigned digits : {1, 5, 13, 17, 22, 29}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << ", steps of " << digits << " bits");
      const unsigned width = traits(dtype).lane_bytes;
      Model before;
      for (const char* name : {"a", "b"}) before.add(name, dtype, {100'003});
      before = scrambled(before, digits);
      Model after = before;
      for (auto& [name, tensor] : after.tensors) {
        for (size_t lane = 0; lane < 100'003; ++lane) {
          const bool is_quiet = lane / 33'000 == 1 && name == "b";
          const uint32_t flips = random() % 300 < (is_quiet ? 297 : 1) ? 0 : 1 | random();
          for (unsigned k = 0; k < width; ++k)
            tensor.bytes[lane * width + k] ^= flips % (1U << digits) >> 8 * k;
        }
      }
      const Bytes patch = check(before, after).blob().read_all();
      EXPECT_TRUE(diff(before.view(), after.view(), {GetParam(), {}, {1}}).blob().read_all() ==
                  patch);
    }
  }
}

TEST_P(RoundTrip, AllBitPatternsWithSignedZerosAndNanPayloads) {
  // Flipping the sign and multiplying by four both leave the low byte alone.
  for (const uint16_t step : {0x8000, 0x0100, 0x0001, 0xFFFF, 0x7FFF, 0x0040}) {
    for (const DType dtype : {DType::kBF16, DType::kF16}) {
      // Spread out, the patterns take the sparse codings; side by side, the dense ones too.
      for (const size_t spacing : {1, 9}) {
        Model before;
        before.add("all", dtype, {spacing << 16});
        Model after = before = scrambled(before, step);
        for (size_t bits = 0; bits < 1 << 16; ++bits) {
          store(&before["all"][2 * spacing * bits], static_cast<uint16_t>(bits));
          store(&after["all"][2 * spacing * bits], static_cast<uint16_t>(bits + step));
        }
        EXPECT_EQ(check(before, after).changed(), 1 << 16);
      }
    }
  }
}

TEST_P(RoundTrip, NoChangeAndNoTensors) {
  const Patch patch = check(Trainer().model(), Trainer().model());
  EXPECT_EQ(patch.base(), patch.target());
  EXPECT_EQ(check({}, {}).elements(), 0);
}

TEST_P(RoundTrip, BytesDoNotDependOnThreads) {
  Trainer trainer(5'000'000);
  const Model before = trainer.model();
  const Bytes expected = check(before, trainer.step()).blob().read_all();
  for (const unsigned threads : {1, 2, 7}) {
    EXPECT_TRUE(diff(before.view(), trainer.model().view(), {GetParam(), {}, {threads}})
                    .blob()
                    .read_all() == expected);
  }
}

TEST_P(RoundTrip, IsNeverALoss) {
  for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF8E4M3, DType::kI64, DType::kF4}) {
    Model model;
    model.add("noise", dtype, {600'000});
    const Patch patch = check(scrambled(model, 1), scrambled(model, 2));
    EXPECT_LE(patch.blob().size(), patch.dense_bytes() * 101 / 100) << to_string(dtype);
  }
}

TEST_P(RoundTrip, ASmallModelCarriesLittleOverhead) {
  Model model;
  for (int layer = 0; layer < 10; ++layer) {
    model.add("layers." + std::to_string(layer) + ".weight", DType::kBF16, {40, 24});
    model.add("layers." + std::to_string(layer) + ".bias", DType::kBF16, {40});
  }
  EXPECT_LT(check(scrambled(model, 1), scrambled(model, 2)).blob().size(), 20'000 + 1000);
}

TEST_P(RoundTrip, ARunCostsAlmostNothingInPositions) {
  Model before = Trainer(1'000'000).model();
  constexpr size_t kStart = 345'678;
  constexpr size_t kRun = 200'000;
  // Relative steps of one cost a bit each, and constant new values cost nothing.
  Model after = before;
  for (size_t i = 2 * kStart; i < 2 * (kStart + kRun); i += 2) {
    uint8_t* lane = &after["layer.weight"][i];
    store<uint16_t>(lane, GetParam() == Codec::kRelative ? load<uint16_t>(lane) + 1 : 0);
  }
  EXPECT_LT(check(before, after).blob().size(),
            500 + (GetParam() == Codec::kRelative ? kRun / 8 : 0));
}

TEST_P(RoundTrip, PositionsAndGapsBeyond32Bits) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer would shadow all 8 GiB";
#endif
  // Pages that are only read all share one page of zeros.
  constexpr uint64_t kSize = (uint64_t{1} << 32) + 16;
  const Pages before(kSize);
  const Pages after(kSize);
  const TensorInfo info = {"huge", DType::kU8, {kSize}};
  const std::vector<uint64_t> places = {0,        255,        512,        769,
                                        66'304,   131'840,    197'377,    (1U << 31) - 1,
                                        1U << 31, kSize - 17, kSize - 16, kSize - 1};
  for (const uint64_t at : places) after.data()[at] = 1 + at % 200;
  const Patch patch =
      diff({{info, {before.data(), kSize}}}, {{info, {after.data(), kSize}}}, {GetParam()});
  EXPECT_EQ(patch.changed(), places.size());
  weightpulse::apply(patch, {{info, {before.data(), kSize}}});
  EXPECT_EQ(std::memcmp(before.data(), after.data(), kSize), 0);
}

TEST_P(RoundTrip, AChainEqualsItsPatchesOneByOne) {
  Trainer trainer(1'500'000);
  const Model start = trainer.model();
  std::vector<Patch> patches = {anchor(start.view())};
  Model last = start;
  for (int step = 0; step < 6; ++step) {
    Model next = trainer.step();
    if (step == 2) next = scrambled(next, 3);
    patches.push_back(diff(last.view(), next.view(), {GetParam()}));
    last = next;
    for (const bool from_anchor : {false, true}) {
      Model held = from_anchor ? scrambled(start, 4) : start;
      prepare(std::span(patches).subspan(from_anchor ? 0 : 1), held.target()).commit();
      EXPECT_EQ(held, last) << step;
    }
  }
  std::swap(patches[1], patches[2]);
  EXPECT_ERROR(prepare(patches, last.target()), "BaseMismatch.*order of the patches");
}

TEST(Anchor, CompressesWeightsWhateverTheirOutliers) {
  for (const size_t spacing : {1'000'000, 300, 3}) {
    Model model = Trainer(400'100).model();
    for (size_t i = 0; i < 400'100; i += spacing)
      store<uint16_t>(&model["layer.weight"][2 * i], i % 2 * 0x0123);
    const Patch patch = anchor(model.view());
    EXPECT_LT(patch.blob().size(), patch.dense_bytes() * 70 / 100);
    Model held = scrambled(model, 1);
    weightpulse::apply(patch, held.target());
    EXPECT_EQ(held, model);
  }
}

TEST(IntegerList, RoundTripsEveryShapeOfList) {
  Random random(3);
  for (int round = 0; round < 3000; ++round) {
    std::vector<uint32_t> values;
    for (uint64_t runs = random() % 4; runs != 0; --runs) {
      const uint64_t width = random() % 33;
      const uint64_t one_in = 1 << random() % 6;
      const bool long_tail = random() % 2 == 0;
      for (uint64_t count = random() % 300; count != 0; --count) {
        values.push_back(random() % one_in != 0
                             ? 0
                             : low_bits(random(), long_tail ? random() % (width + 1) : width));
      }
    }
    if (round % 50 == 0) values.resize(values.size() + round % 7, UINT32_MAX);
    ListWriter writer;
    writer.put_list(values);
    Buffer<uint8_t> bytes;
    WireWriter out(bytes);
    writer.finish(out);
    WireReader in(bytes);
    ListReader reader;
    reader.start(in);
    std::vector<uint32_t> back(values.size());
    reader.get_list(back);
    reader.finish();
    ASSERT_EQ(back, values);
  }
}

}  // namespace
}  // namespace weightpulse::test
