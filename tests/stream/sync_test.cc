#include <list>

#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

using testing::HasSubstr;

class Sync : public testing::TestWithParam<bool> {
 protected:
  TemporaryFolder folder;
  std::shared_ptr<Store> store =
      GetParam() ? open_store((folder / "stream").native()) : memory_store();
  Trainer trainer;
  Publisher publisher{store};
};

INSTANTIATE_TEST_SUITE_P(Stores, Sync, testing::Bool(), [](const auto& on_disk) {
  return on_disk.param ? "Directory" : "Memory";
});

TEST_P(Sync, JoinsLateCatchesUpAndThenFollows) {
  Worker worker(store, trainer.model());
  EXPECT_FALSE(worker.subscriber.fetch());
  EXPECT_ERROR(worker.subscriber.sync(), "NotFound.*nothing has been published");
  for (const int count : {4, 7, 1}) {
    train(publisher, trainer, count);
    const Synced synced = worker.subscriber.sync();
    EXPECT_EQ(worker.model, trainer.model());
    EXPECT_EQ(synced.from_anchor, count == 4);
    EXPECT_EQ(synced.patches, count == 4 ? 3 : count);
    EXPECT_FALSE(worker.subscriber.fetch(Seconds(0.02)));
  }
  EXPECT_EQ(worker.subscriber.version(), publisher.flush());
  EXPECT_EQ(worker.warnings, "");
}

TEST_P(Sync, ReachesTheHeadFromNoiseAtEveryPointOfAChain) {
  for (int step = 0; step < 6; ++step) {
    train(publisher, trainer, 1, step);
    Worker worker(store, trainer.model());
    EXPECT_EQ(worker.subscriber.sync().version.step, step);
    EXPECT_EQ(worker.model, trainer.model());
  }
}

TEST_P(Sync, NeedsNoAnchorIfItHoldsAnyVersion) {
  for (const Model& start : train(publisher, trainer, 4)) {
    Worker worker(store, start);
    worker.hold(start);
    EXPECT_FALSE(worker.subscriber.sync().from_anchor);
    EXPECT_EQ(worker.model, trainer.model());
  }
}

TEST_P(Sync, RepairsAlteredWeightsAndSaysWhy) {
  const std::vector<Model> models = train(publisher, trainer, 6);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  worker.hold(models[0]);
  train(publisher, trainer, 1, 6);
  EXPECT_TRUE(worker.subscriber.sync().repaired);
  EXPECT_EQ(worker.model, trainer.model());
  EXPECT_THAT(worker.warnings, HasSubstr("no longer version 6"));

  for (const int new_steps : {1, 0}) {
    worker.model["frozen"][3] ^= 4;
    train(publisher, trainer, new_steps, 7);
    const Synced synced = worker.subscriber.sync();
    EXPECT_TRUE(synced.repaired && synced.from_anchor);
    EXPECT_EQ(worker.model, trainer.model());
  }
  EXPECT_THAT(worker.warnings, HasSubstr("\"frozen\" differs"));
}

TEST_P(Sync, StopsWhenRepairsKeepRecurring) {
  train(publisher, trainer, 1);
  Worker worker(store, trainer.model());
  for (int round = 0; round < 9; ++round) {
    worker.subscriber.sync();
    worker.model["frozen"][0] ^= 1;
  }
  EXPECT_ERROR(worker.subscriber.sync(), "BaseMismatch.*something else must be writing");
  EXPECT_FALSE(worker.subscriber.version());
}

TEST_P(Sync, FollowsATrainerThatResumesFromAnEarlierStep) {
  train(publisher, trainer, 8);
  Trainer resumed = trainer;
  std::list<Worker> workers;
  for (int step = 8; step <= 10; ++step) {
    train(publisher, trainer, 1, step);
    workers.emplace_back(store, trainer.model()).subscriber.sync();
  }
  workers.emplace_back(store, trainer.model());
  Publisher restarted(store);
  resumed.step();
  for (int step = 8; step <= 10; ++step)
    EXPECT_FALSE(restarted.publish(resumed.step().view(), step).is_anchor);
  for (Worker& worker : workers) {
    EXPECT_EQ(worker.subscriber.sync().version.sequence, 14);
    EXPECT_EQ(worker.model, resumed.model());
  }
  EXPECT_ERROR(publisher.publish(trainer.step().view(), 11),
               "Conflict.*another publisher committed version 14");
}

TEST_P(Sync, TreatsAStepWithNoChangeAsAVersion) {
  train(publisher, trainer, 1);
  Worker worker(store, trainer.model());
  const Digest before = worker.subscriber.sync().version.digest;
  EXPECT_EQ(publisher.publish(trainer.model().view(), 1).changed, 0);
  const Version version = worker.subscriber.sync().version;
  EXPECT_EQ(version.sequence, 2);
  EXPECT_EQ(version.digest, before);
}

TEST_P(Sync, ReachesAnyRetainedStep) {
  const std::vector<Model> models = train(publisher, trainer, 5, 10);
  Worker worker(store, trainer.model());
  for (const int step : {12, 14, 10, 11}) {
    worker.subscriber.sync(Seconds(0), {.step = step});
    EXPECT_EQ(worker.model, models[step - 10]);
  }
  EXPECT_ERROR(worker.subscriber.sync(Seconds(0), {.step = 9}),
               "NotFound.*from step 10 to step 14");
}

TEST_P(Sync, WritesNothingBeforeTheCommitAndRefusesAStaleOne) {
  const std::vector<Model> models = train(publisher, trainer, 1);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  train(publisher, trainer, 1);
  const StreamUpdate stale = worker.subscriber.fetch_current();
  EXPECT_EQ(worker.model, models[0]);
  EXPECT_EQ(worker.sequence(), 1);
  EXPECT_THAT(stale.changed_tensors(), testing::ElementsAre("layer.weight"));
  train(publisher, trainer, 1);
  worker.subscriber.sync();
  EXPECT_ERROR(stale.commit(), "Conflict.*stale");
  EXPECT_EQ(worker.model, trainer.model());
}

TEST_P(Sync, ChangesItsTensorsOnlyWhenAsked) {
  train(publisher, trainer, 1);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  Model grown = trainer.model();
  grown.add("adapter", DType::kF16, {8});
  EXPECT_ERROR(Worker(store, grown), "SchemaMismatch.*extra: \"adapter\"");
  EXPECT_ERROR(publisher.publish(grown.view(), 1), "SchemaMismatch.*publish an anchor");
  EXPECT_FALSE(publisher.publish(trainer.model().view(), 1).is_anchor);
  EXPECT_TRUE(publisher.publish(grown.view(), 2, {.anchor = true}).is_anchor);
  EXPECT_ERROR(worker.subscriber.sync(), "SchemaMismatch.*missing: \"adapter\"");
  Worker larger(store, grown);
  larger.subscriber.sync();
  EXPECT_EQ(larger.model, grown);
}

TEST_P(Sync, SaysSoWhenTheStreamWasReplaced) {
  const std::vector<Model> models = train(publisher, trainer, 1);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  for (const std::string& key : keys_of(*store)) store->remove(key);
  Publisher other(store);
  train(other, trainer, 3);
  EXPECT_ERROR(worker.subscriber.sync(), "Conflict.*another stream");
  EXPECT_EQ(worker.model, models[0]);
  EXPECT_ERROR(train(publisher, trainer, 1), "Conflict.*wiped or replaced");
}

}  // namespace
}  // namespace weightpulse::test
