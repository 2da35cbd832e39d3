#include "base/pages.h"
#include "support/gpu.h"
#include "support/reseal.h"
#include "tensor/dtype.h"

namespace weightpulse::test {
namespace {

constexpr auto kLastDtype = static_cast<uint8_t>(DType::kU64);

/// Most changes are small steps, and some are to any byte of an element.
Model altered(Model model, double density, Random& random) {
  for (auto& [name, tensor] : model.tensors) {
    const size_t stride = std::max(1U, traits(tensor.dtype).bits / 8);
    for (size_t i = 0; i < tensor.bytes.size(); i += stride) {
      if (!std::bernoulli_distribution(density)(random)) continue;
      const bool far = random() % 8 == 0;
      tensor.bytes[i + (far ? random() % stride : 0)] +=
          far ? 1 + random() % 255 : 1 - random() % 2 * 2;
    }
  }
  return model;
}

class GpuPasses : public testing::TestWithParam<Codec> {
 protected:
  /// Makes the patch and applies it, on GPUs and on the CPU.
  static void check(const Model& before, const Model& after, size_t shift = 0,
                    const std::vector<int>& gpus = {0}) {
    const GpuModel held(before, shift, gpus);
    const GpuModel fresh(after, shift * 3 % 16, gpus);
    const Patch patch = diff(before.view(), after.view(), {GetParam()});
    EXPECT_TRUE(diff(held.view(), fresh.view(), {GetParam()}).blob().read_all() ==
                patch.blob().read_all());
    EXPECT_EQ(digest(fresh.view()), patch.target());

    Model near = before;
    const Update expected = prepare(patch, near.target());
    const Update update = prepare(patch, held.target());
    EXPECT_EQ(held.read(), before);
    EXPECT_EQ(update.changed_tensors(), expected.changed_tensors());
    for (const std::string& name : expected.changed_tensors()) {
      const TensorChanges wanted = expected.changes(name);
      const TensorChanges found = update.changes(name);
      EXPECT_TRUE(found.positions == wanted.positions && found.values == wanted.values) << name;
    }
    for (int twice = 0; twice < 2; ++twice) {
      update.commit();
      EXPECT_EQ(held.read(), after);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Codecs, GpuPasses, testing::Values(Codec::kRelative, Codec::kAbsolute));

TEST_P(GpuPasses, EveryDtypeAndDensityGivesTheBytesOfTheCpu) {
  Random random(5);
  for (uint8_t number = 0; number <= kLastDtype; ++number) {
    const auto dtype = static_cast<DType>(number);
    for (const double density : {0.0, 0.001, 0.02, 0.12, 0.4, 1.0}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << " at " << density);
      Model before;
      before.add("matrix", dtype, {4, 1 + random() % 12'000});
      before.add("small", dtype, {4 * (1 + random() % 70)});
      before.add("empty", dtype, {3, 0});
      if (traits(dtype).bits >= 8) before.add("scalar", dtype, {});
      before = scrambled(before, random());
      check(before, altered(before, density, random));
    }
  }
}

TEST_P(GpuPasses, AnyAlignmentOnEitherGpu) {
  Random random(6);
  Model before;
  for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF8E4M3, DType::kF64}) {
    for (const uint64_t size : {1, 3, 63, 64, 65, 255, 256, 257, 513, 4097})
      before.add(std::string(to_string(dtype)) + std::to_string(size), dtype, {size});
  }
  for (size_t shift = 0; shift < 16; ++shift) {
    before = scrambled(before, shift);
    check(before, altered(before, 0.05, random), shift, {0, 1});
  }
}

TEST_P(GpuPasses, AllBitPatternsWithSignedZerosAndNanPayloads) {
  for (const uint16_t step : {0x8000, 0x0100, 0x0001, 0xFFFF, 0x7FFF}) {
    for (const DType dtype : {DType::kBF16, DType::kF16}) {
      Model before;
      before.add("all", dtype, {9 << 16});
      Model after = before = scrambled(before, step);
      for (size_t bits = 0; bits < 1 << 16; ++bits) {
        store(&before["all"][18 * bits], static_cast<uint16_t>(bits));
        store(&after["all"][18 * bits], static_cast<uint16_t>(bits + step));
      }
      check(before, after);
    }
  }
}

TEST_P(GpuPasses, MoreTensorsAndMoreChangesThanABatchHolds) {
  Random random(7);
  Model many;
  for (int t = 0; t < 4200; ++t) many.add(std::to_string(t), DType::kBF16, {9});
  many = scrambled(many, 1);
  const Model next = altered(many, 0.1, random);
  // One block, since the stand-in is slow to open thousands.
  Model flat;
  for (const Model* model : {static_cast<const Model*>(&many), &next}) {
    Bytes& bytes = flat.add(model == &many ? "a" : "b", DType::kU8, {uint64_t{4200} * 18});
    uint8_t* out = bytes.data();
    for (const Tensor& tensor : model->view()) out = std::ranges::copy(tensor.data, out).out;
  }
  const GpuModel blocks(flat);
  const auto split = [&](const MutableTensor& block) {
    MutableWeights weights;
    for (const Tensor& tensor : many.view())
      weights.push_back({tensor.info, block.data.subspan(18 * weights.size(), 18), block.device});
    return weights;
  };
  const MutableWeights held = split(blocks.target()[0]);
  const Patch patch = diff(read_only(held), read_only(split(blocks.target()[1])), {GetParam()});
  EXPECT_TRUE(patch.blob().read_all() ==
              diff(many.view(), next.view(), {GetParam()}).blob().read_all());
  weightpulse::apply(patch, held);
  EXPECT_TRUE(blocks.read()["a"] == flat["b"]);

  Model large;
  large.add("w", DType::kF8E4M3, {22 << 20});
  Model after = large = scrambled(large, 2);
  for (size_t i = 0; i < after["w"].size(); i += 10) ++after["w"][i];
  check(large, after);
}

TEST_P(GpuPasses, ACastOnTheWayIsTheCastOfTheCpu) {
  const std::vector<uint32_t> lows = {0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001};
  Model masters;
  uint8_t* out = masters.add("w", DType::kF32, {lows.size() << 16}).data();
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : lows) store(std::exchange(out, out + 4), high << 16 | low);
  }
  masters.add("kept", DType::kF32, {3});
  Random random(8);
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    const DiffOptions options = {GetParam(), {dtype, {"kept"}}};
    Model before = masters;
    before.add("w", dtype, {lows.size() << 16});
    weightpulse::apply(anchor(masters.view(), options), before.target());
    before = altered(before, 0.02, random);
    const Patch expected = diff(before.view(), masters.view(), options);
    const GpuModel fresh(masters, 4);
    const GpuModel held(before, 2);
    EXPECT_LT(traffic_of([&] {
                EXPECT_TRUE(diff(held.view(), fresh.view(), options).blob().read_all() ==
                            expected.blob().read_all());
                EXPECT_EQ(digest(fresh.view(), {}, options.cast), expected.target());
              }),
              expected.dense_bytes() / 10);
  }
}

TEST_P(GpuPasses, ARoutineStepMovesLittleMoreThanItsChanges) {
  constexpr int64_t kCells = 5;
  constexpr int64_t kBytesPerCell = 1000;
  Trainer trainer(4'000'000);
  const GpuModel held(trainer.model());
  const GpuModel fresh(trainer.step());
  std::optional<Patch> patch;
  const int64_t sent = traffic_of([&] { patch = diff(held.view(), fresh.view(), {GetParam()}); });
  const int64_t taken = traffic_of([&] { weightpulse::apply(*patch, held.target()); });
  EXPECT_EQ(held.read(), trainer.model());
  const auto changes = static_cast<int64_t>(patch->changed());
  EXPECT_GT(changes, 20'000);
  // Both ends together stay within 12 bytes.
  for (const int64_t moved : {sent, taken}) {
    EXPECT_GE(moved, 6 * changes);
    EXPECT_LE(moved, 6 * changes + kCells * kBytesPerCell);
  }
}

TEST_P(GpuPasses, OldAndNewMayLieAnywhere) {
  Trainer trainer;
  const Model before = trainer.model();
  const Model& after = trainer.step();
  const Bytes expected = diff(before.view(), after.view(), {GetParam()}).blob().read_all();
  const GpuModel held(before);
  const GpuModel fresh(after, 0, {1});
  for (const auto& [from, to] : {std::pair(held.view(), fresh.view()),
                                 {held.view(), after.view()},
                                 {before.view(), fresh.view()}})
    EXPECT_TRUE(diff(from, to, {GetParam()}).blob().read_all() == expected);
  EXPECT_TRUE(anchor(fresh.view()).blob().read_all() == anchor(after.view()).blob().read_all());
}

TEST_P(GpuPasses, AChainEqualsItsPatchesOneByOne) {
  Trainer trainer(700'000);
  const Model start = trainer.model();
  std::vector<Patch> patches = {anchor(start.view())};
  for (Model last = start; patches.size() < 4; last = trainer.model()) {
    patches.push_back(diff(last.view(), trainer.step().view(), {GetParam()}));
    for (const bool from_anchor : {false, true}) {
      const GpuModel held(from_anchor ? scrambled(start, 4) : start);
      prepare(std::span(patches).subspan(from_anchor ? 0 : 1), held.target()).commit();
      EXPECT_EQ(held.read(), trainer.model());
    }
  }
}

TEST_P(GpuPasses, AnyFlippedBitOnTheGpuIsAWrongBase) {
  Trainer trainer(3000);
  const Model before = trainer.model();
  const Patch patch = diff(before.view(), trainer.step().view(), {GetParam()});
  const GpuModel held(before);
  for (size_t bit = 0; bit < size_t{8} * 6000; bit += 97) {
    Model damaged = before;
    damaged["layer.weight"][bit / 8] ^= 1 << bit % 8;
    held.load(damaged);
    EXPECT_ERROR(weightpulse::apply(patch, held.target()), "^BaseMismatch");
    EXPECT_EQ(held.read(), damaged);
  }
}

TEST_P(GpuPasses, AlteredSegmentsAreRefusedOrHarmless) {
  Trainer trainer(30'000);
  const Model before = trainer.model();
  const Patch good = diff(before.view(), trainer.step().view(), {GetParam()});
  const GpuModel held(before);
  Random random(9);
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    const Patch bad = Patch::from_bytes(reseal(good, [&](Index&, std::vector<Bytes>& segments) {
      segments.back()[random() % segments.back().size()] ^= 1 << random() % 8;
    }));
    held.load(before);
    const std::string error = error_of([&] { weightpulse::apply(bad, held.target()); });
    EXPECT_THAT(error, testing::ContainsRegex("^CorruptData|^no error"));
    EXPECT_EQ(held.read(), error == "no error" ? trainer.model() : before);
    refused += error == "no error" ? 0 : 1;
  }
  EXPECT_GT(refused, 300);
}

TEST(GpuMemory, AWorkerKeepsNoMoreThanASixteenthAndTheStagingSize) {
  Model before;
  before.add("w", DType::kU8, {40 << 20});
  Model after = before;
  for (size_t i = 0; i < after["w"].size(); i += 9) ++after["w"][i];
  const GpuModel held(before);
  StandInCounters& counters = *stand_in_counters();
  const int64_t idle = counters.peak = counters.held;
  weightpulse::apply(diff(before.view(), after.view(), {Codec::kAbsolute}), held.target());
  EXPECT_EQ(held.read(), after);
  // All the changes would take 23 MB.
  EXPECT_GT(counters.peak - idle, 17 << 20);
  EXPECT_LE(counters.peak - idle, (40 << 20) / 16 + (16 << 20));
}

TEST(GpuMemory, PositionsBeyond32Bits) {
  constexpr uint64_t kSize = (uint64_t{1} << 32) + 32;
  const TensorInfo info = {"huge", DType::kBF16, {kSize / 2}};
  const std::shared_ptr<Device> device = stand_in();
  // Pages that are only read all share one page of zeros.
  const std::shared_ptr<uint8_t> held(stand_in_allocate(0, kSize), stand_in_free);
  const std::shared_ptr<uint8_t> fresh(stand_in_allocate(0, kSize), stand_in_free);
  const Pages before(kSize);
  const Pages after(kSize);
  run_on(0, [&] {
    for (const uint64_t at : {uint64_t{0}, kSize / 2 - 18, kSize / 2, kSize - 34, kSize - 2})
      after.data()[at] = fresh.get()[at] = 1 + at % 200;
  });
  const DiffOptions options = {Codec::kAbsolute};
  const Patch patch =
      diff({{info, {held.get(), kSize}, device}}, {{info, {fresh.get(), kSize}, device}}, options);
  EXPECT_TRUE(patch.blob().read_all() ==
              diff({{info, {before.data(), kSize}}}, {{info, {after.data(), kSize}}}, options)
                  .blob()
                  .read_all());
  weightpulse::apply(patch, {{info, {held.get(), kSize}, device}});
  run_on(0, [&] { EXPECT_EQ(std::memcmp(held.get(), after.data(), kSize), 0); });
}

TEST(GpuGolden, StoredPatchesApplyAndAreMadeAgain) {
  const std::filesystem::path folder = WEIGHTPULSE_GOLDEN;
  for (const std::string name : {"dtypes", "cells", "trained"}) {
    const Patch first = Patch::open(folder / (name + ".anchor"));
    Model before;
    for (const TensorInfo& tensor : first.tensors())
      before.add(tensor.name, tensor.dtype, tensor.shape);
    weightpulse::apply(first, before.target());
    for (const Codec codec : {Codec::kRelative, Codec::kAbsolute}) {
      SCOPED_TRACE(name + "." + std::string(to_string(codec)));
      const Patch patch = Patch::open(folder / (name + "." + std::string(to_string(codec))));
      const GpuModel held(scrambled(before, 1));
      weightpulse::apply(first, held.target());
      weightpulse::apply(patch, held.target());
      const Model after = held.read();
      EXPECT_EQ(digest(after.view()), patch.target());
      EXPECT_TRUE(diff(GpuModel(before).view(), held.view(), {codec}).blob().read_all() ==
                  diff(before.view(), after.view(), {codec}).blob().read_all());
    }
  }
}

}  // namespace
}  // namespace weightpulse::test
