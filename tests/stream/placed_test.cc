#include <weightpulse/history.h>

#include "base/crypto.h"
#include "base/text.h"
#include "stream/subscribe/scratch_folder.h"
#include "support/placed_run.h"

namespace weightpulse::test {
namespace {

using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;

TEST(Placed, TakesAnyBoxesOfEveryWidthOnAnyDeviceByEitherCodec) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Codec codec = seed % 2 == 0 ? Codec::kAbsolute : Codec::kRelative;
    PlacedRun run(1 + seed % 3, codec);
    if (codec == Codec::kRelative && run.ranks.size() > 1)
      run.options.host_copy = run.folder / "copy";
    run.model.add("scalar", DType::kF32, {});
    run.model.add("empty", DType::kF16, {0, 4});
    for (const DType dtype : {DType::kF4, DType::kU8, DType::kBF16, DType::kF32, DType::kI64})
      run.model.add(std::string(to_string(dtype)), dtype, {5, 1 + random() % 30, 14});
    // Cells end inside its rows.
    if (seed < 6) run.model.add("large", DType::kI64, {3, 141, 1001});
    run.model = scrambled(run.model, seed);
    for (const auto& [name, tensor] : run.model.tensors) place_at_random(run, name, random);
    place_at_random(run, "BF16", random);  // A second copy, cut elsewhere.
    for (const auto& rank : run.ranks)
      rank->device = seed % 4 < 2 ? nullptr : std::make_shared<FarMemory>();
    run.publish();
    EXPECT_EQ(run.follow(), "in place, anchor");
    run.step(2000);
    EXPECT_THAT(run.follow(), testing::StartsWith("in place"));
    run.step();
    run.step(3);
    EXPECT_THAT(run.follow(), testing::StartsWith("in place"));
    EXPECT_EQ(run.proof.proved.size(), run.model.tensors.size());
  }
}

TEST(Placed, FindsAndRepairsDamageOnAnyRankWithOrWithoutNews) {
  for (const auto& [size, codec] : std::map<unsigned, Codec>{
           {1, Codec::kRelative}, {2, Codec::kRelative}, {3, Codec::kAbsolute}}) {
    PlacedRun run(size, codec);
    if (size == 2) run.options.host_copy = run.folder / "copy";
    run.add_layer();
    run.publish();
    run.follow();
    for (size_t box = 0; box < 3; ++box) {
      EXPECT_EQ(run.follow(), "empty");
      run.ranks.back()->boxes[box].bytes[77] ^= 0x10;
      if (box != 1) run.step(1'000'000);
      EXPECT_THAT(run.follow(), testing::MatchesRegex("in place.*repaired"));
    }
  }
}

TEST(Placed, WritesNothingOverAVersionThatSomethingElseHasLoaded) {
  for (const Codec codec : {Codec::kRelative, Codec::kAbsolute}) {
    for (const size_t period : {3, 200, 1'000'000}) {
      PlacedRun run(1, codec);
      run.add_layer();
      run.publish();
      run.follow();
      run.step(period);
      BoxedModel loaded = *run.ranks[0];
      loaded.start_from(run.model);
      for (size_t box = 0; box < loaded.boxes.size(); ++box)
        std::ranges::copy(loaded.boxes[box].bytes, run.ranks[0]->boxes[box].bytes.begin());
      EXPECT_THAT(run.follow(), testing::HasSubstr("repaired"));
    }
  }
}

TEST(Placed, DoesNotLetEqualDamageToReplicasCancelOut) {
  PlacedRun run(3, Codec::kAbsolute);
  run.add_layer();
  run.publish();
  run.follow();
  for (const size_t rank : {1, 2}) run.ranks[rank]->boxes[2].bytes[5] ^= 1;
  EXPECT_EQ(run.follow(), "in place, anchor, repaired");
}

TEST(Placed, ProvesWhatTheCommitReallyLeft) {
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer();
  run.publish();
  run.ranks[1]->after_write = [&] { run.ranks[1]->boxes[1].bytes[0] ^= 1; };
  EXPECT_THAT(run.update(), Each(ContainsRegex("BaseMismatch.*tensor \"o\" differs")));
  EXPECT_FALSE(run.holds_version());
}

TEST(Placed, RefusesBoxesThatDoNotFitBeforeItWrites) {
  const std::vector<std::pair<std::function<void(PlacedRun&)>, std::string>> faults = {
      {[](PlacedRun& run) { run.ranks[1]->boxes.pop_front(); },
       "SchemaMismatch.*part of tensor \"q"},
      {[](PlacedRun& run) { ++run.ranks[1]->boxes[0].placement.offset[0]; },
       "SchemaMismatch.*beyond"},
      {[](PlacedRun& run) { run.ranks[1]->boxes[0].placement.tensor = "k"; }, "no tensor \"k"},
      {[](PlacedRun& run) { run.ranks[1]->boxes[0].placement.strides[0] = 0; },
       "overlap in memory"},
      {[](PlacedRun& run) { run.ranks[1]->boxes[0].placement.offset = {}; }, "for each axis"},
      {[](PlacedRun& run) { run.model.add("more", DType::kU8, {1}); }, "\"more\", which no rank"},
      {[](PlacedRun& run) { run.ranks[0]->lists.transformed = {"q"}; }, "need proof"}};
  for (const auto& [fault, message] : faults) {
    PlacedRun run(2, Codec::kAbsolute);
    run.add_layer();
    fault(run);
    run.publish();
    EXPECT_THAT(run.update(), Each(ContainsRegex(message)));
    EXPECT_THAT(run.ranks[0]->boxes[0].bytes, Each(0xEE));
  }
}

TEST(Placed, MakesOneHostCopyForRanksThatNeedItAndRemovesIt) {
  std::mutex mutex;
  std::set<std::string> folders;
  {
    PlacedRun run(2, Codec::kRelative);
    run.options.subscriber.stream.warn = [&](const std::string& message) {
      const std::scoped_lock lock(mutex);
      EXPECT_THAT(message, ContainsRegex("part of tensor.*host copy in"));
      const size_t start = message.rfind(' ') + 2;
      folders.insert(message.substr(start, message.size() - start - 1));
    };
    run.add_layer();
    run.publish();
    run.follow();
    run.step();
    EXPECT_EQ(run.follow(), "in place");
    ASSERT_EQ(folders.size(), 1);
    EXPECT_EQ(fs::status(*folders.begin()).permissions(), fs::perms::owner_all);
  }
  EXPECT_FALSE(fs::exists(*folders.begin()));
}

TEST(ScratchFolder, OnlyAnAbandonedOneIsSweptAway) {
  const fs::path parent = ScratchFolder::find_room(1);
  const ScratchFolder held(parent, to_hex(random_bytes(8)));
  const fs::path abandoned = held.path().string() + "0";
  fs::create_directories(abandoned / "model");
  EXPECT_ERROR(ScratchFolder::find_room(UINT64_MAX), "IoError.*name a folder as host_copy");
  EXPECT_TRUE(fs::exists(held.path()));
  EXPECT_FALSE(fs::exists(abandoned));
}

TEST(Placed, LetsTensorsShareMemoryOnlyWhileTheyAreEqual) {
  PlacedRun run(1, Codec::kRelative);
  run.add_layer();
  run.model.add("twin", DType::kF32, {48}) = run.model["norm"];
  run.ranks[0]->lists.boxes = {{"twin", {0}, {48}, run.ranks[0]->boxes[2].bytes.data()}};
  run.publish();
  run.follow();
  run.model["twin"][3] = ++run.model["norm"][3];
  run.publish();
  EXPECT_EQ(run.follow(), "in place");
  run.step();
  EXPECT_THAT(run.update(), Each(ContainsRegex("SchemaMismatch.*share memory")));
  ++run.ranks[0]->lists.boxes[0].data;
  run.ranks[0]->is_moved = true;
  EXPECT_THAT(run.update(), Each(ContainsRegex("InvalidArgument.*overlap in memory")));
}

TEST(Placed, CommitsOnlyTheLastUpdateAndOnlyToTheMemoryThatItProved) {
  PlacedRun run(1, Codec::kAbsolute);
  run.add_layer();
  run.publish();
  PlacedSubscriber subscriber(run.store, run.ranks[0]);
  const std::optional<PlacedUpdate> stale = subscriber.fetch();
  const std::optional<PlacedUpdate> last = subscriber.fetch();
  if (!stale || !last) FAIL();
  EXPECT_ERROR(stale->commit(), "Conflict.*stale");
  run.ranks[0]->is_moved = true;
  EXPECT_ERROR(last->commit(), "Conflict.*moved");
  EXPECT_THAT(run.ranks[0]->boxes[0].bytes, Each(0xEE));
  if (const std::optional<PlacedUpdate> update = subscriber.fetch()) update->commit();
  EXPECT_TRUE(run.ranks[0]->holds(run.model));
  EXPECT_FALSE(subscriber.fetch());
}

TEST(Traced, NeedsNoAnchorAfterTheRunsFirstCheckpoint) {
  for (const Codec codec : {Codec::kAbsolute, Codec::kRelative}) {
    PlacedRun run(2, codec);
    run.add_layer(true);
    run.model.add("draft", DType::kU8, {100});
    for (const auto& rank : run.ranks) {
      rank->lists.unused = {"draft"};
      rank->lists.transformed = {"norm"};
      rank->convert = [](TensorChanges& tensor) {
        if (tensor.info.name == "norm") std::ranges::reverse(tensor.values);
        return true;
      };
    }
    if (codec == Codec::kRelative) run.options.host_copy = run.folder / "copy";
    run.start_engine();
    run.publish();
    for (int step = 0; step < 2; ++step) {
      run.step();
      EXPECT_EQ(run.follow(), "in place");
    }
    EXPECT_THAT(run.proof.proved, ElementsAre("o", "q"));
    EXPECT_THAT(run.proof.reloaded, ElementsAre("norm"));
    EXPECT_THAT(run.proof.unused, ElementsAre("draft"));
    EXPECT_EQ(run.ranks[0]->complete_loads, 0);
  }
}

TEST(Traced, WritesNothingInPlaceUntilACompleteLoadHasProvedIt) {
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer(true);
  run.publish();
  EXPECT_EQ(run.follow(), "complete, anchor");
  run.step();
  EXPECT_EQ(run.follow(), "in place");
  for (const auto& rank : run.ranks) rank->start_from(scrambled(run.model, 9));
  for (const auto& rank : run.ranks) rank->is_moved = true;
  EXPECT_EQ(run.follow(), "complete, anchor, repaired");
}

bool reverse_q(TensorChanges& tensor) {
  auto* lanes = reinterpret_cast<uint16_t*>(tensor.values.data());
  if (tensor.info.name == "q") std::reverse(lanes, lanes + 48);
  return true;
}

TEST(Traced, ReloadsWhatFailsItsProofFromThenOn) {
  for (const bool has_copy : {false, true}) {
    PlacedRun run(2, Codec::kAbsolute);
    run.add_layer(true);
    run.ranks[0]->convert = reverse_q;
    if (has_copy) run.options.host_copy = run.folder / "copy";
    run.start_engine();
    run.publish();
    for (int step = 1; step <= 3; ++step) {
      run.step();
      EXPECT_EQ(run.follow(), has_copy || step > 1 ? "complete" : "complete, anchor");
      EXPECT_EQ(run.ranks[1]->complete_loads, step);
      EXPECT_THAT(run.proof.reloaded, ElementsAre("q"));
    }
    EXPECT_EQ(run.follow(), "empty");
  }
}

/// The first rank reverses a row of "q", which is a layer with "norm". "o" is a layer of its own.
void start_with_layers(PlacedRun& run, bool has_boxes) {
  run.add_layer(true);
  for (const auto& rank : run.ranks) {
    rank->lists.layers = {{"o"}, {"norm", "q"}};
    if (!has_boxes && rank == run.ranks[0]) rank->unplaced = {"q"};
  }
  run.ranks[0]->convert = reverse_q;
  run.start_engine();
  run.publish();
}

TEST(Shadowed, ALayerIsPatchedProvedAndRepaired) {
  for (const Codec codec : {Codec::kAbsolute, Codec::kRelative}) {
    for (const bool is_far : {false, true}) {
      PlacedRun run(2, codec);
      if (is_far) run.ranks[0]->device = std::make_shared<FarMemory>();
      start_with_layers(run, false);
      for (const size_t period : {200, 1, 200}) {
        run.step(period);
        EXPECT_EQ(run.follow(), "in place");
        EXPECT_THAT(run.proof.proved, ElementsAre("norm", "o", "q"));
      }
      const int builds = run.ranks[1]->builds;
      ++run.model["o"][0];
      run.publish();
      EXPECT_EQ(run.follow(), "in place");
      EXPECT_EQ(run.ranks[1]->builds, builds);
      for (const bool has_news : {false, true}) {
        run.ranks[0]->boxes[0].bytes[9] ^= 4;
        ++run.model["o"][0];
        has_news ? run.publish() : void(--run.model["o"][0]);
        EXPECT_THAT(run.follow(), testing::EndsWith("repaired"));
      }
    }
  }
}

TEST(Shadowed, ALayerWhosePlacementFailsItsProofIsBuiltAsideFromThenOn) {
  PlacedRun run(2, Codec::kAbsolute);
  start_with_layers(run, true);
  run.step();
  EXPECT_EQ(run.follow(), "complete, anchor");
  run.step();
  EXPECT_EQ(run.follow(), "in place");
  EXPECT_THAT(run.proof.proved, ElementsAre("norm", "o", "q"));
}

TEST(Shadowed, ALayerThatIsNotBuiltAsAtTheStartIsRefusedBeforeAnyWrite) {
  PlacedRun run(2, Codec::kAbsolute);
  start_with_layers(run, false);
  const Bytes before = run.ranks[0]->boxes[0].bytes;
  run.ranks[0]->convert = run.ranks[1]->convert;
  run.step();
  EXPECT_THAT(run.update(), Each(ContainsRegex("UnsupportedFormat.*\"norm\".*restart")));
  EXPECT_EQ(run.ranks[0]->boxes[0].bytes, before);
}

TEST(Shadowed, ALayerThatTheModelAltersAfterEachWriteIsNotCalledProved) {
  PlacedRun run(1, Codec::kAbsolute);
  start_with_layers(run, false);
  run.options.started_from.clear();
  run.ranks[0]->after_write = [&] { run.ranks[0]->boxes[0].bytes[0] ^= 1; };
  for (int step = 0; step < 2; ++step) {
    run.step();
    EXPECT_THAT(run.update(), kAllFine);
    EXPECT_THAT(run.proof.reloaded, ElementsAre("norm", "q"));
  }
  run.ranks[0]->after_write();
  EXPECT_TRUE(run.ranks[0]->holds(run.model));
}

TEST(Traced, RefusesALoaderThatForgetsHowItArrangedTheStart) {
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer(true);
  const auto plain = std::exchange(run.ranks[0]->convert, reverse_q);
  run.start_engine();
  run.ranks[0]->convert = plain;
  for (int step = 0; step < 2; ++step) {
    run.step();
    EXPECT_THAT(run.update(), Each(ContainsRegex("UnsupportedFormat.*\"q\".*restart")));
    EXPECT_FALSE(run.holds_version());
  }
}

TEST(Traced, RefusesALoaderThatSkipsATensor) {
  PlacedRun run(1, Codec::kAbsolute);
  run.add_layer(true);
  run.start_engine();
  run.ranks[0]->convert = [](const TensorChanges& tensor) { return tensor.info.name != "o"; };
  run.step();
  EXPECT_THAT(run.update(true), Each(ContainsRegex("BaseMismatch.*left tensor \"o\"")));
}

TEST(Traced, FailsOnAllRanksAndThenLoadsEverything) {
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer(true);
  run.publish();
  run.follow();
  run.step();
  run.ranks[1]->after_write = [] { throw IoError("out of memory"); };
  EXPECT_THAT(run.update(), Each(ContainsRegex("IoError.*out of memory")));
  EXPECT_FALSE(run.holds_version());
  run.ranks[1]->after_write = [] {};
  EXPECT_THAT(run.follow(), testing::StartsWith("complete"));
}

TEST(PlacedRanks, TakeATagWhoseVersionWasPrunedOrAStep) {
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer();
  run.publish();
  const Model best = run.model;
  tag(run.store, "best");
  for (int step = 0; step < 40; ++step) run.step(1);
  for (int round = 0; round < 2; ++round) prune(run.store, {1, 1, Seconds(0)});
  ASSERT_GT(inspect(run.store).versions.front().sequence, 1);
  run.follow();

  const Model newest = std::exchange(run.model, best);
  run.wanted = {.tag = "best"};
  EXPECT_THAT(run.follow(), testing::HasSubstr("anchor"));
  EXPECT_EQ(run.follow(), "empty");
  run.model = newest;
  run.wanted = {.step = 0};
  EXPECT_THAT(run.follow(), testing::StartsWith("in place"));
  run.wanted = {.tag = "absent"};
  EXPECT_THAT(run.update(), testing::Each(testing::StartsWith("NotFound")));
}

TEST(PlacedRanks, AreNotRepairedForEverIfSomethingKeepsAlteringThem) {
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer();
  run.publish();
  run.follow();
  int repairs = 0;
  std::vector<std::string> errors;
  for (; repairs < 20; ++repairs) {
    ++run.ranks[1]->boxes[0].bytes[0];
    errors = run.update();
    if (errors[0] != "no error") break;
  }
  EXPECT_EQ(repairs, 8);
  EXPECT_THAT(errors, testing::Each(testing::StartsWith("BaseMismatch")));
}

}  // namespace
}  // namespace weightpulse::test
