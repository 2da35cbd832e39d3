#include "support/placed.h"

#include <numeric>

#include "support/ranks.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;

/// A trainer, and the ranks of an engine that follow it.
class PlacedRun : public ThreadRanks {
 public:
  PlacedRun(unsigned size, Codec codec)
      : ThreadRanks(size), publisher_(store, {.codec = codec}), subscribers_(size) {
    for (unsigned rank = 0; rank < size; ++rank) ranks.push_back(std::make_shared<BoxedModel>());
  }

  /// Rows of "q" and columns of "o" are split, and "norm" is on every rank.
  void add_layer(bool needs_proof = false) {
    const uint64_t rows = 32 * ranks.size();
    model.add("q", DType::kBF16, {rows, 48});
    model.add("o", DType::kBF16, {48, rows});
    model.add("norm", DType::kF32, {48});
    model = scrambled(model, 1);
    for (uint64_t rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank]->add(info("q"), {32 * rank, 0}, {32, 48}, {0, 1});
      ranks[rank]->add(info("o"), {0, 32 * rank}, {48, 32}, {0, 1});
      ranks[rank]->add(info("norm"), {0}, {48}, {0});
      ranks[rank]->lists.needs_proof = needs_proof;
    }
  }
  TensorInfo info(const std::string& name) const {
    return {name, model.tensors.at(name).dtype, model.tensors.at(name).shape};
  }

  /// The engine loads the weights as they are now from a checkpoint.
  void start_engine() {
    options.started_from = folder / "first.safetensors";
    weightpulse::apply(std::vector{anchor(model.view())}, options.started_from);
    for (const auto& rank : ranks) rank->start_from(model);
  }

  /// Changes one byte in `period`.
  void step(size_t period = 200) {
    for (auto& [name, tensor] : model.tensors) {
      for (size_t i = 0; i < divide_up(tensor.bytes.size(), period); ++i)
        ++tensor.bytes[random_() % tensor.bytes.size()];
    }
    publish();
  }
  void publish() { sequence_ = publisher_.publish(model.view(), 0).sequence; }

  std::vector<std::string> update(bool complete = false) {
    took_anchor_ = false;
    return on_each([&](unsigned rank) {
      std::optional<PlacedSubscriber>& own = subscribers_[rank];
      if (!own) own.emplace(store, ranks[rank], options, std::make_shared<Group>(ranks_of(rank)));
      const std::optional<PlacedUpdate> fetched = own->fetch(Seconds(0), {sequence_, complete});
      if (rank == 0) last = fetched;
      if (fetched && fetched->info().from_anchor) took_anchor_ = true;
      if (fetched) fetched->commit();
      const Proof found = own->prove();
      if (rank == 0) proof = found;
    });
  }
  /// Updates, checks every rank's bytes, and says how it went.
  std::string follow(bool complete = false) {
    EXPECT_THAT(update(complete), kAllFine);
    for (const auto& rank : ranks) EXPECT_TRUE(rank->holds(model));
    if (!last) return "nothing";
    return std::string(last->is_empty()      ? "empty"
                       : last->is_complete() ? "complete"
                                             : "in place") +
           (took_anchor_ ? ", anchor" : "") + (last->info().repaired ? ", repaired" : "");
  }
  bool holds_version() const {
    return std::ranges::any_of(subscribers_, [](const auto& own) { return own && own->version(); });
  }

  TemporaryFolder folder;
  std::shared_ptr<Store> store = memory_store();
  Model model;
  std::vector<std::shared_ptr<BoxedModel>> ranks;
  PlacedOptions options;
  std::optional<PlacedUpdate> last;
  Proof proof;

 private:
  Random random_{1};
  Publisher publisher_;
  uint64_t sequence_ = 0;
  std::atomic<bool> took_anchor_ = false;  ///< Of ranks that share a copy, only one does.
  std::vector<std::optional<PlacedSubscriber>> subscribers_;
};

/// Cuts a tensor along one axis among the ranks, each part in an order of its own.
void place_at_random(PlacedRun& run, const std::string& name, Random& random) {
  const Extents whole = placed_shape(run.info(name));
  const size_t axis = whole.empty() ? 0 : random() % whole.size();
  uint64_t start = 0;
  for (const auto& rank : run.ranks) {
    Extents offset(whole.size());
    Extents shape = whole;
    if (!whole.empty()) {
      offset[axis] = start;
      shape[axis] = whole[axis] - start;
      if (rank != run.ranks.back()) shape[axis] = random() % (shape[axis] + 1);
      start += shape[axis];
    }
    std::vector<size_t> order(whole.size());
    std::iota(order.begin(), order.end(), 0);
    if (random() % 2 == 0 && !order.empty())
      std::swap(order[random() % order.size()], order.back());
    rank->add(run.info(name), offset, shape, order, random() % 2 * 3);
  }
}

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
      {[](PlacedRun& run) { run.ranks[1]->boxes[0].placement.strides[0] = 0; }, "lacks memory"},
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
  PlacedRun run(2, Codec::kRelative);
  run.add_layer();
  run.publish();
  EXPECT_THAT(run.update(), Each(ContainsRegex("InvalidArgument.*host_copy")));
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
      EXPECT_EQ(run.follow(), has_copy ? "complete" : "complete, anchor");
      EXPECT_EQ(run.ranks[1]->complete_loads, step);
      EXPECT_THAT(run.proof.reloaded, ElementsAre("q"));
    }
    EXPECT_EQ(run.follow(), "empty");
  }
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

}  // namespace
}  // namespace weightpulse::test
