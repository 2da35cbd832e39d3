// Streams whose first version has no anchor: one comes later, or the workers have a checkpoint.
#include "base/clock.h"
#include "base/priority.h"
#include "base/task.h"
#include "base/text.h"
#include "support/cluster.h"

namespace weightpulse::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class Starts : public testing::Test {
 protected:
  Starts() { weightpulse::apply(std::vector{anchor(first.view())}, checkpoint); }

  /// Makes `view` call `instead` before it stores the first anchor or a part of it.
  static void at_the_anchor(WatchedStore& view, const std::function<void()>& instead) {
    view.before = [instead](std::string_view call, const std::string& key) {
      if (call == "put" && key.starts_with("objects/") && Priority::ahead() != nullptr) instead();
    };
  }
  void hold_back_the_anchor(WatchedStore& view) {
    at_the_anchor(view, [this] {
      while (!may_go_on) pause_for(Seconds(0.001));
    });
  }
  uint64_t stored() {
    uint64_t bytes = 0;
    for (const std::string& key : keys_of(*store)) bytes += read_key(*store, key).size();
    return bytes;
  }
  StreamOptions from_checkpoint() const { return {.start_from = checkpoint}; }

  Trainer trainer{200'000};
  const Model first = trainer.model();
  const TemporaryFolder folder;
  const std::filesystem::path checkpoint = folder / "first.safetensors";
  const std::shared_ptr<Store> store = memory_store();
  const std::shared_ptr<WatchedStore> far = std::make_shared<WatchedStore>(store);
  std::atomic<bool> may_go_on = false;
};

TEST_F(Starts, PatchesGoAheadOfTheFirstAnchor) {
  hold_back_the_anchor(*far);
  Publisher publisher(far, {.background = true});
  const Published published = publisher.publish(first.view(), 0);
  EXPECT_TRUE(published.is_anchor);
  train(publisher, trainer, 3, 1);
  Worker with(store, first);
  Worker without(store, first);
  with.hold(first);
  EXPECT_EQ(with.subscriber.sync(Seconds(30), {.sequence = 4}).patches, 3);
  EXPECT_EQ(with.model, trainer.model());

  EXPECT_FALSE(without.subscriber.fetch(Seconds(0.01)));
  EXPECT_THAT(without.warnings, HasSubstr("is still uploading"));
  EXPECT_ERROR(without.subscriber.sync(Seconds(0.01)), "NotFound.*still uploading");
  Task waiting([&] { without.subscriber.sync(); });
  EXPECT_FALSE(waiting.wait(Seconds(0.1)));
  may_go_on = true;
  publisher.flush();
  waiting.await();
  EXPECT_EQ(without.model, trainer.model());
  EXPECT_EQ(verify(store).links.front().bytes, published.bytes);
}

TEST_F(Starts, ShardedPatchesGoAheadOfTheFirstAnchor) {
  Cluster cluster(3, store, {.background = true});
  for (const auto& own : cluster.stores) hold_back_the_anchor(*own);
  EXPECT_THAT(cluster.publish(first, 0), Each("no error"));
  for (int step = 1; step < 3; ++step)
    EXPECT_THAT(cluster.publish(trainer.step(), step), Each("no error"));
  Worker worker(store, first);
  worker.hold(first);
  worker.subscriber.sync(Seconds(30), {.sequence = 3});
  EXPECT_EQ(worker.model, trainer.model());
  may_go_on = true;
  EXPECT_THAT(cluster.flush(), Each("no error"));
  EXPECT_EQ(verify(store).links.size(), 3);
}

TEST_F(Starts, AFlushFailsUntilTheStreamHasAnAnchor) {
  at_the_anchor(*far, [&] {
    if (!may_go_on) throw StoreError("full");
  });
  Publisher publisher(far, {.background = true});
  train(publisher, trainer, 2);
  EXPECT_ERROR(publisher.flush(), "StoreError: an anchor has not reached.*full");
  {
    const auto own = std::make_shared<WatchedStore>(copy_of(*store));
    own->before = far->before;
    Publisher restarted(own, {.background = true});
    restarted.publish(trainer.model().view(), 2);
    EXPECT_ERROR(restarted.flush(), "an anchor has not reached");
  }
  may_go_on = true;
  publisher.flush();
  EXPECT_NO_THROW(verify(store));
  train(publisher, trainer, 3, 2);
  publisher.flush();
  EXPECT_EQ(merge(store, {.spans = {2}}).size(), 1) << "version 1 has no anchor, but 3 has";
}

TEST_F(Starts, ARestartedTrainerStoresTheAnchorThatNeverCame) {
  hold_back_the_anchor(*far);
  {
    Publisher killed(far, {.background = true});
    killed.publish(first.view(), 0);
    while (killed.backlog() != 0) pause_for(Seconds(0.001));
  }
  for (const bool has_first_weights : {true, false}) {
    const auto copy = copy_of(*store);
    Publisher(copy).publish((has_first_weights ? first : trainer.step()).view(), 1);
    EXPECT_NO_THROW(verify(copy));
  }
}

TEST_F(Starts, ACheckpointStandsInForTheAnchor) {
  Publisher publisher(store, {.stream = from_checkpoint()});
  uint64_t patches = 0;
  for (int step = 1; step <= 3; ++step)
    patches += publisher.publish(trainer.step().view(), step).bytes;
  EXPECT_LT(stored(), patches + 10'000);
  EXPECT_EQ(inspect(store).start_from, checkpoint);

  Worker worker(store, first);
  EXPECT_ERROR(worker.subscriber.sync(), "NotFound.*starts from .*first.safetensors.*--start-from");
  worker.hold(first);
  EXPECT_EQ(worker.subscriber.sync().bytes, patches);
  Worker told(store, first, {.stream = from_checkpoint()});
  EXPECT_EQ(told.subscriber.sync().bytes, patches);
  EXPECT_EQ(worker.model, trainer.model());
  EXPECT_EQ(told.model, trainer.model());

  Publisher restarted(store, {.stream = from_checkpoint()});
  EXPECT_FALSE(restarted.publish(trainer.step().view(), 4).is_anchor);
  EXPECT_THAT(verify(store, from_checkpoint()).links,
              Each(testing::Field(&Link::start, testing::Ne(0))));
  tag(store, "kept", {.stream = from_checkpoint()});
  EXPECT_EQ(Worker(store, first).subscriber.sync(Seconds(0), {.tag = "kept"}).version.step, 4);
  merge(store, {.anchor = true, .stream = from_checkpoint()});
  EXPECT_EQ(Worker(store, first).subscriber.sync().version.step, 4);
}

TEST_F(Starts, AWorkerThatIsBehindDoesNotGoBackToTheCheckpoint) {
  Publisher publisher(store, {.stream = from_checkpoint()});
  train(publisher, trainer, 9);
  merge(store, {.stream = from_checkpoint()});
  Worker worker(store, first, {.stream = from_checkpoint()});
  worker.subscriber.sync(Seconds(0), {.sequence = 2});
  EXPECT_FALSE(worker.subscriber.sync().from_anchor);
}

TEST_F(Starts, ASyncKeepsTheCheckpointThatTheStreamLacks) {
  Publisher publisher(store, {.stream = from_checkpoint()});
  publisher.publish(first.view(), 0);
  for (const char* name : {"unchanged", "changed"}) {
    std::filesystem::create_directory(folder / name);
    std::filesystem::copy(checkpoint, folder / name / "model.safetensors");
    EXPECT_FALSE(sync(store, folder / name).from_anchor);
    publisher.publish(trainer.step().view(), 1);
    sync(store, folder / name);
    EXPECT_EQ(digest(Checkpoint::open(folder / name)), digest(trainer.model().view()));
    EXPECT_EQ(digest(Checkpoint::open(folder / name / "replaced-model")), digest(first.view()));
  }
}

TEST_F(Starts, AnAnchorComesOnceItIsDue) {
  Publisher publisher(store, {.stream = from_checkpoint()});
  int step = 0;
  while (store->list("catalogs").empty() && step < 1000)
    publisher.publish(trainer.step().view(), ++step);
  EXPECT_GT(step, 50);
  EXPECT_EQ(Worker(store, first).subscriber.sync().version.step, step);
}

TEST_F(Starts, AnotherCheckpointIsRefusedByName) {
  Publisher(store, {.stream = from_checkpoint()}).publish(trainer.step().view(), 1);
  const std::filesystem::path wrong = folder / "wrong.safetensors";
  weightpulse::apply(std::vector{anchor(scrambled(first, 3).view())}, wrong);
  Worker worker(store, first, {.stream = {.start_from = wrong}});
  EXPECT_ERROR(worker.subscriber.sync(),
               "starts from .*first.safetensors.*wrong.safetensors. has the digest");
  EXPECT_EQ(worker.model, scrambled(first, 99));

  Model other;
  other.add("w", DType::kBF16, {7});
  const auto empty = memory_store();
  EXPECT_ERROR(Publisher(empty, {.stream = from_checkpoint()}).publish(other.view(), 1),
               "SchemaMismatch");
  EXPECT_ERROR(
      Publisher(empty, {.stream = {.start_from = folder / "none"}}).publish(other.view(), 1),
      "NotFound.*none");
  EXPECT_THAT(keys_of(*empty), testing::IsEmpty());
}

TEST_F(Starts, RanksStartFromACheckpointOrFromAnotherStream) {
  const std::string parent = folder / "parent";
  Publisher earlier(open_store(parent));
  earlier.publish(trainer.step().view(), 6);
  earlier.publish(first.view(), 7);
  earlier.publish(trainer.step().view(), 8);
  tag(open_store(parent), "base", {.version = {.step = 7}});
  for (const std::string& start : {checkpoint.string(), parent + "@7", parent + "@base"}) {
    for (const unsigned ranks : {1, 3}) {
      const auto fork = memory_store();
      Cluster cluster(ranks, fork, {.stream = {.start_from = start}});
      EXPECT_THAT(cluster.publish(trainer.step(), 8), Each("no error"));
      EXPECT_FALSE(cluster.last.is_anchor);
      EXPECT_EQ(inspect(fork).start_from, start);
      Worker worker(fork, first);
      worker.hold(first);
      Worker told(fork, first, {.stream = {.start_from = start}});
      for (Worker* each : {&worker, &told}) {
        each->subscriber.sync();
        EXPECT_EQ(each->model, trainer.model());
      }
    }
  }
}

TEST(Priorities, WorkBehindWaitsForUrgentWork) {
  Priority priority;
  std::optional<Priority::Urgent> urgent(std::in_place, priority);
  Task behind([&] {
    const Priority::Behind scope(&priority);
    Priority::give_way();
  });
  Priority::give_way();
  EXPECT_FALSE(behind.wait(Seconds(0.1)));
  urgent.reset();
  behind.await();
}

}  // namespace
}  // namespace weightpulse::test
