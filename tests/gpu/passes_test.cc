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

TEST_P(GpuPasses, ThousandsOfTensorsAndMoreChangesThanAQueueHolds) {
  Random random(7);
  Model many;
  for (int t = 0; t < 4200; ++t) many.add(std::to_string(t), DType::kBF16, {9});
  many = scrambled(many, 1);
  const Model next = altered(many, 0.1, random);
  const GpuModel block(as_one_block(many));
  const GpuModel next_block(as_one_block(next));
  const MutableWeights held = split_up(block, many);
  const Patch patch = diff(read_only(held), read_only(split_up(next_block, next)), {GetParam()});
  EXPECT_TRUE(patch.blob().read_all() ==
              diff(many.view(), next.view(), {GetParam()}).blob().read_all());
  weightpulse::apply(patch, held);
  EXPECT_EQ(block.read(), as_one_block(next));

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

TEST_P(GpuPasses, AChainOfAnyDensitiesGivesOneListOfChanges) {
  Random random(10);
  for (const DType dtype : {DType::kF4, DType::kF8E4M3, DType::kBF16, DType::kF32, DType::kI64}) {
    Model start;
    start.add("w", dtype, {6, 20'002});
    start = scrambled(start, 1);
    Model last = start;
    std::vector<Patch> patches;
    for (const double density : {0.01, 0.3, 0.0, 0.001, 1.0, 0.02}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << " at " << density);
      Model next = density == 1 ? scrambled(last, 2) : altered(last, density, random);
      patches.push_back(diff(last.view(), next.view(), {GetParam()}));
      last = std::move(next);
      const GpuModel held(start, 8);
      const Update update = prepare(patches, held.target());
      const TensorChanges changes = update.changes("w");
      Bytes rebuilt = changes.is_whole ? changes.values : start["w"];
      const unsigned unit = element_bytes(dtype);
      for (size_t i = 0; i < changes.positions.size(); ++i)
        std::copy_n(&changes.values[i * unit], unit, &rebuilt[changes.positions[i] * unit]);
      EXPECT_TRUE(rebuilt == last["w"]);
      update.commit();
      EXPECT_EQ(held.read(), last);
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

TEST(GpuMemory, AWorkerKeepsNoMoreThanASixteenthAnd16MiB) {
  warm_up();
  Model before;
  before.add("w", DType::kU8, {40 << 20});
  Model after = before;
  for (size_t i = 0; i < after["w"].size(); i += 5) ++after["w"][i];
  const GpuModel held(before);
  StandInCounters& counters = *stand_in_counters();
  const Patch patch = diff(before.view(), after.view(), {Codec::kAbsolute});
  (void)prepare(patch, held.target(), {1});  // Lists this long make a queue's buffers grow.
  const StandInCounters idle = counters;
  const Update update = prepare(patch, held.target(), {1});
  // The changes take 24 MiB. The rest wait in pinned memory, and have a window of their size.
  const int64_t crossing = traffic_of([&] { update.commit(); });
  const int64_t kept = counters.held - idle.held - crossing;
  EXPECT_NEAR(kept + crossing, 24 << 20, 20'000);
  EXPECT_LE(kept, (40 << 20) / 16 + (16 << 20));
  EXPECT_EQ(held.read(), after);
}

TEST(GpuMemory, ChangesWaitInPinnedMemoryWhenTheGpuIsFull) {
  warm_up();
  Random random(3);
  Model before;
  before.add("lists", DType::kBF16, {4 << 20});
  before.add("nearly all", DType::kBF16, {1 << 19});
  before.add("noise", DType::kBF16, {1 << 19});
  Model after = before = scrambled(before, 1);
  nudge(after, 50, random);
  for (size_t i = 0; i < after["nearly all"].size(); i += 2) ++after["nearly all"][i];
  after["noise"] = noise(1 << 20, random);
  const Patch patch = diff(before.view(), after.view());
  const GpuModel held(before);
  StandInCounters& counters = *stand_in_counters();
  // There is room for one thread's scratch memory, and nothing beside it.
  counters.most_held = counters.held + (5 << 20) + 1000;
  std::optional<Update> prepared;
  EXPECT_ERROR(prepared = prepare(patch, held.target(), {1}), "^no error");
  counters.most_held = 0;
  const Update& update = prepared.value();
  Model near = before;
  const Update expected = prepare(patch, near.target());
  for (const std::string& name : expected.changed_tensors())
    EXPECT_TRUE(update.changes(name).values == expected.changes(name).values) << name;
  const int64_t allocations = counters.allocations;
  EXPECT_GT(traffic_of([&] { update.commit(); }), 2 << 20);
  EXPECT_EQ(counters.allocations, allocations);
  EXPECT_EQ(held.read(), after);

  // The next fetch pins nothing anew.
  const int64_t pinned = counters.pinned;
  prepared.reset();
  EXPECT_EQ(counters.pinned, pinned);
  held.load(before);
  counters.most_held = counters.held + (5 << 20) + 1000;
  EXPECT_ERROR(prepared = prepare(patch, held.target(), {1}), "^no error");
  counters.most_held = 0;
  EXPECT_EQ(counters.pinned, pinned);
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
