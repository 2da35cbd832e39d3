#include <latch>

#include "base/clock.h"
#include "support/cluster.h"

namespace weightpulse::test {
namespace {

class Sharded : public testing::TestWithParam<std::tuple<unsigned, Codec, bool>> {
 protected:
  static unsigned size() { return std::get<0>(GetParam()); }
  static PublisherOptions options() {
    return {.codec = std::get<1>(GetParam()), .background = std::get<2>(GetParam())};
  }
  std::shared_ptr<Store> store = memory_store();
};

INSTANTIATE_TEST_SUITE_P(Layouts, Sharded,
                         testing::Values(std::tuple(1, Codec::kRelative, false),
                                         std::tuple(2, Codec::kAbsolute, true),
                                         std::tuple(3, Codec::kRelative, true),
                                         std::tuple(5, Codec::kRelative, false)));

TEST_P(Sharded, GivesTheDigestOfTheWholeWeights) {
  Trainer trainer(700'000);
  Cluster cluster(size(), store, options());
  Worker worker(store, trainer.model());
  for (int step = 0; step < 5; ++step) {
    const Model before = trainer.model();
    ASSERT_THAT(cluster.publish(step == 3 ? before : trainer.step(), step), kAllFine);
    EXPECT_EQ(cluster.last.digest, digest(trainer.model().view()));
    if (step != 0) {
      const Patch whole = diff(before.view(), trainer.model().view(), {options().codec});
      EXPECT_EQ(cluster.last.changed, whole.changed());
      EXPECT_LT(cluster.last.bytes, whole.blob().size() * 11 / 10 + 200 * size());
    }
    ASSERT_THAT(cluster.flush(), kAllFine);
    EXPECT_EQ(worker.subscriber.sync().from_anchor, step == 0);
    EXPECT_EQ(worker.model, trainer.model());
  }
  EXPECT_EQ(verify(store).versions.size(), 5);
  for (const auto& own : cluster.stores)
    EXPECT_LT(own->written_bytes, 1.5 * cluster.last.dense_bytes / size());
}

TEST_P(Sharded, KeepsJoiningCheapAndPrunes) {
  PublisherOptions pruning = options();
  pruning.retention = {2, 1, Seconds(0)};
  Cluster cluster(size(), store, pruning);
  Model model = Trainer().model();
  for (int step = 0; step < 30; ++step)
    ASSERT_THAT(cluster.publish(model = scrambled(model, step), step), kAllFine);
  ASSERT_THAT(cluster.flush(), kAllFine);
  prune(store, {2, 1, Seconds(0)});
  prune(store, {2, 1, Seconds(0)});
  EXPECT_LT(verify(store).versions.size(), 10);
  Worker worker(store, model);
  worker.subscriber.sync();
  EXPECT_EQ(worker.model, model);
}

TEST_P(Sharded, ResumesFromAnEarlierStepUnderAnotherSharding) {
  Trainer trainer(700'000);
  Publisher first(store, options());
  const std::vector<Model> models = train(first, trainer, 4);
  first.flush();
  Cluster cluster(size(), store, options());
  ASSERT_THAT(cluster.publish(models[1], 1), kAllFine);
  ASSERT_THAT(cluster.flush(), kAllFine);
  EXPECT_FALSE(cluster.last.is_anchor);
  Worker worker(store, models[0]);
  worker.hold(models[3]);
  EXPECT_EQ(worker.subscriber.sync().patches, 1);
  EXPECT_EQ(worker.model, models[1]);
}

TEST_P(Sharded, AFaultOnOneRankIsThrownOnAllAndTheNextStepCarriesOn) {
  for (const bool lands : {false, true}) {
    for (const unsigned rank : {0U, size() - 1}) {
      for (int n = 0; n < 6; ++n) {
        Trainer trainer;
        store = memory_store();
        Cluster cluster(size(), store, options());
        ASSERT_THAT(cluster.publish(trainer.step(), 0), kAllFine);
        ASSERT_THAT(cluster.flush(), kAllFine);
        std::atomic<int> calls = 0;
        WatchedStore& faulty = *cluster.stores[rank];
        (lands ? faulty.after : faulty.before) = [&](std::string_view, const std::string&) {
          if (calls++ == n) throw StoreError("injected");
        };
        for (const auto& errors : {cluster.publish(trainer.step(), 1), cluster.flush()})
          EXPECT_THAT(errors,
                      testing::AnyOf(kAllFine, testing::Each(testing::StartsWith("StoreError"))));
        calls = 100;
        ASSERT_THAT(cluster.publish(trainer.step(), 2), kAllFine);
        ASSERT_THAT(cluster.flush(), kAllFine);
        Worker worker(store, trainer.model());
        worker.subscriber.sync();
        EXPECT_EQ(worker.model, trainer.model());
      }
    }
  }
}

TEST_P(Sharded, ShardsThatAreStreamedGiveTheSamePatches) {
  Trainer trainer(700'000);
  Cluster at_once(size(), memory_store(), options());
  Cluster streaming(size(), store, options());
  for (int step = 0; step < 3; ++step) {
    ASSERT_THAT(at_once.publish(trainer.step(), step), kAllFine);
    ASSERT_THAT(streaming.publish_streaming(trainer.model(), step), kAllFine);
    EXPECT_EQ(streaming.last.bytes, at_once.last.bytes);
  }
  ASSERT_THAT(streaming.flush(), kAllFine);
  EXPECT_EQ(verify(store).versions.back().digest, digest(trainer.model().view()));
}

TEST_P(Sharded, ResumesByPatchesWhoeverWroteThem) {
  for (const unsigned earlier_size : {1U, 4U, size()}) {
    store = memory_store();
    Trainer trainer(1'500'000);
    Cluster earlier(earlier_size, store, options());
    const Model checkpoint = trainer.model();
    for (int step = 0; step < 4; ++step)
      ASSERT_THAT(earlier.publish(step == 0 ? checkpoint : trainer.step(), step), kAllFine);
    ASSERT_THAT(earlier.flush(), kAllFine);
    if (earlier_size == 4) merge(store, {.spans = {2}});
    Cluster resumed(size(), store, options());
    ASSERT_THAT(resumed.publish(checkpoint, 0), kAllFine);
    ASSERT_THAT(resumed.flush(), kAllFine);
    EXPECT_FALSE(resumed.last.is_anchor);
    EXPECT_LT(resumed.read_bytes(), resumed.last.dense_bytes / 5) << "it downloaded an anchor";
    EXPECT_EQ(verify(store).versions.back().digest, digest(checkpoint.view()));
  }
}

TEST(Ranks, FailTogetherWhateverIsThrownAndWherever) {
  Trainer trainer;
  const auto store = memory_store();
  Cluster cluster(3, store);
  int64_t step = 0;
  const auto expect_failure_and_recovery = [&](const std::vector<std::string>& errors) {
    using testing::StartsWith;
    EXPECT_THAT(errors, testing::ElementsAre(StartsWith("Cancelled: rank 1"), "not an Error",
                                             StartsWith("Cancelled: rank 1")));
    cluster.stores[1]->before = cluster.stores[1]->after;
    ASSERT_THAT(cluster.publish(trainer.step(), ++step), kAllFine);
    EXPECT_EQ(verify(store).versions.back().digest, digest(trainer.model().view()));
  };
  for (const std::function<void()>& fail :
       std::vector<std::function<void()>>{[] { throw std::bad_alloc(); }, [] { throw 7; }}) {
    expect_failure_and_recovery(
        cluster.publish_streaming(trainer.step(), ++step, [&](unsigned rank) {
          if (rank == 1) fail();
        }));
    cluster.stores[1]->before = [&](std::string_view, const std::string&) { fail(); };
    expect_failure_and_recovery(cluster.publish(trainer.step(), ++step));
  }
}

TEST(Ranks, KeepMeetingWhileAnyOfThemWaitsForTheStore) {
  const auto store = memory_store();
  Trainer trainer;
  Publisher(store).publish(trainer.model().view(), 0);
  for (const unsigned slow : {0U, 1U}) {
    Cluster cluster(2, store);
    // No call returns until the ranks have met again. One that waited inside a gather would hang.
    cluster.stores[slow]->before = [&](std::string_view, const std::string&) {
      for (const uint64_t start = cluster.gathers; cluster.gathers < start + 2;)
        pause_for(Seconds(0.001));
    };
    ASSERT_THAT(cluster.publish(trainer.step(), 1), kAllFine);
    EXPECT_FALSE(cluster.last.is_anchor);
  }
}

TEST(Ranks, CoalesceBehindAnySlowLinkOnlyIfAsked) {
  for (const unsigned slow : {0U, 2U}) {
    const auto store = memory_store();
    Trainer trainer;
    Cluster cluster(3, store, {.background = true, .keep_every_step = false});
    ASSERT_THAT(cluster.publish(trainer.step(), 0), kAllFine);
    ASSERT_THAT(cluster.flush(), kAllFine);
    std::latch released(1);
    cluster.stores[slow]->before = [&](std::string_view, const std::string&) { released.wait(); };
    const uint64_t written = cluster.stores[1]->written_bytes;
    for (int step = 1; step <= 20; ++step)
      EXPECT_THAT(step % 2 == 0 ? cluster.publish(trainer.step(), step)
                                : cluster.publish_streaming(trainer.step(), step),
                  kAllFine);
    released.count_down();
    ASSERT_THAT(cluster.flush(), kAllFine);
    const StreamInfo info = verify(store);
    EXPECT_THAT(
        info.versions,
        testing::ElementsAre(testing::_, testing::Field(&Version::step, 1),
                             testing::Field(&Version::digest, digest(trainer.model().view()))));
    EXPECT_LT(cluster.stores[1]->written_bytes - written,
              info.links[1].bytes + info.links[2].bytes);
  }
  const auto store = memory_store();
  Trainer trainer;
  Cluster cluster(2, store, {.background = true});
  ASSERT_THAT(cluster.publish(trainer.step(), 0), kAllFine);
  for (int step = 1; step < 9; ++step) {
    ASSERT_THAT(cluster.publish(trainer.step(), step), kAllFine);
    EXPECT_GE(inspect(store).versions.size(), step);
  }
}

TEST(Ranks, ThatDoNotShareAStoreAreToldSo) {
  Cluster cluster(2, memory_store());
  cluster.stores[1]->redirect(memory_store());
  EXPECT_THAT(cluster.publish(Trainer().model(), 0),
              testing::Each(testing::HasSubstr("must share one store")));
}

std::vector<Shard> replica_of(const Model& model) {
  std::vector<Shard> own;
  for (const Tensor& tensor : model.view()) own.push_back({tensor.info, 0, tensor.data});
  return own;
}

TEST(Shards, OfReplicasTheLowestRankAloneSends) {
  const Model model = Trainer().model();
  const auto store = memory_store();
  Cluster cluster(3, store);
  ASSERT_THAT(cluster.publish([&](unsigned /*rank*/) { return replica_of(model); }, 0), kAllFine);
  EXPECT_LT(cluster.last.bytes, anchor(model.view()).blob().size() + 100);
  EXPECT_EQ(verify(store).versions.back().digest, digest(model.view()));
}

TEST(Shards, ReplicasThatDifferAreRefusedAtTheFirstStepOrAtEveryStep) {
  const Model model = Trainer().model();
  Model other = model;
  ++other["frozen"].back();
  const auto refused = testing::Each(
      testing::ContainsRegex("^BaseMismatch: tensor \"frozen\" differs between ranks 0 and 2; "));
  for (const bool streams : {false, true}) {
    for (const bool every_step : {false, true}) {
      const auto store = memory_store();
      Cluster cluster(3, store, {.check_replicas = every_step});
      const auto publish = [&](const Model& of_last_rank) {
        return cluster.on_each([&](unsigned rank) {
          const std::vector<Shard> own = replica_of(rank == 2 ? of_last_rank : model);
          ShardedPublisher& publisher = cluster.publisher(rank);
          streams ? publisher.publish([&](Intake& intake) { intake.add(own); }, 0)
                  : publisher.publish(own, 0);
        });
      };
      EXPECT_THAT(publish(other), refused);
      EXPECT_ERROR(inspect(store), "NotFound");
      EXPECT_THAT(publish(model), kAllFine);
      if (every_step) {
        EXPECT_THAT(publish(other), refused);
      }
      EXPECT_THAT(publish(model), kAllFine);
      EXPECT_EQ(verify(store).versions.size(), 2);
    }
  }
}

TEST(Shards, ThatDoNotFitTogetherAreRefusedOnEveryRank) {
  const Model model = Trainer().model();
  const auto store = memory_store();
  Cluster cluster(2, store);
  const auto expect_refused = [&](const std::function<void(Shard&)>& alter, const char* pattern) {
    const auto shards = [&](unsigned rank) {
      std::vector<Shard> own = cluster.shards(model, rank);
      if (rank == 1) alter(own.front());
      return own;
    };
    EXPECT_THAT(cluster.publish(shards, 0), testing::Each(testing::ContainsRegex(pattern)));
  };
  expect_refused([](Shard& shard) { shard.data = {}; }, "leave a gap");
  expect_refused([](Shard& shard) { shard.offset -= 8; }, "overlap");
  expect_refused([](Shard& shard) { shard.offset += 8; }, "are no shard of");
  expect_refused([](Shard& shard) { shard.info.shape.push_back(1); }, "SchemaMismatch");
  EXPECT_ERROR(inspect(store), "NotFound");
  EXPECT_THAT(cluster.publish(model, 0), kAllFine);
}

}  // namespace
}  // namespace weightpulse::test
