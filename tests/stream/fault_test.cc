#include <latch>
#include <thread>

#include "base/clock.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

class Faults : public testing::Test {
 protected:
  std::shared_ptr<Store> store = memory_store();
  std::shared_ptr<WatchedStore> link = std::make_shared<WatchedStore>(store);
  Trainer trainer;

  Model newest() {
    Worker worker(store, trainer.model());
    worker.subscriber.sync();
    return worker.model;
  }
};

/// Fails calls from number `first` on: one, or all.
WatchedStore::Hook failing(int first, bool for_good, const std::shared_ptr<int>& calls) {
  return [=](std::string_view /*call*/, const std::string& /*key*/) {
    const int number = (*calls)++;
    if (number == first || (for_good && number > first)) throw StoreError("injected");
  };
}

TEST_F(Faults, AFailedUploadIsRaisedAndTheNextPatchSkipsIt) {
  for (const bool background : {false, true}) {
    Publisher publisher(link, {.background = background});
    train(publisher, trainer, 3);
    publisher.flush();
    Worker worker(store, trainer.model());
    const uint64_t before = worker.subscriber.sync().version.sequence;
    link->before = failing(1, true, std::make_shared<int>());
    EXPECT_ERROR((train(publisher, trainer, 1, 3), publisher.flush()), "StoreError: injected");
    link->before = link->after;
    link->read_bytes = 0;
    train(publisher, trainer, 1, 4);
    publisher.flush();
    EXPECT_LT(link->read_bytes, 5000) << "it downloaded weights that it had";
    const Synced synced = worker.subscriber.sync();
    EXPECT_EQ(synced.version.sequence, before + 1);
    EXPECT_EQ(synced.patches, 1);
    EXPECT_EQ(worker.model, trainer.model());
  }
}

TEST_F(Faults, EveryCallOfAPublishMayFailOrLoseItsReply) {
  Publisher publisher(link);
  train(publisher, trainer, 1);
  const WatchedStore::Hook nothing = link->before;
  std::set<std::string> errors;
  for (const auto hook : {&WatchedStore::before, &WatchedStore::after}) {
    for (const bool for_good : {false, true}) {
      for (int first = 0, reached = 1; reached > first; ++first) {
        const Model old = trainer.model();
        const auto calls = std::make_shared<int>();
        (*link).*hook = failing(first, for_good, calls);
        const std::string error = error_of([&] { train(publisher, trainer, 1); });
        (*link).*hook = nothing;
        reached = *calls + 1;
        errors.insert(error.substr(0, 33));
        EXPECT_THAT(newest(),
                    testing::AnyOf(trainer.model(), error == "no error" ? trainer.model() : old));
        train(publisher, trainer, 1);
        ASSERT_EQ(newest(), trainer.model());
      }
    }
  }
  EXPECT_THAT(errors, testing::ElementsAre("StoreError: injected",
                                           "StoreError: it is unknown whether", "no error"));
  EXPECT_NO_THROW(verify(store));
}

TEST_F(Faults, EveryCallOfASyncMayFail) {
  Publisher publisher(store);
  train(publisher, trainer, 1);
  Worker worker(link, trainer.model());
  worker.subscriber.sync();
  const Model old = trainer.model();
  train(publisher, trainer, 3);
  int first = 0;
  for (;; ++first) {
    link->before = failing(first, false, std::make_shared<int>());
    if (error_of([&] { worker.subscriber.sync(); }) == "no error") break;
    ASSERT_EQ(worker.model, old);
    ASSERT_EQ(worker.sequence(), 1);
  }
  EXPECT_GT(first, 5);
  EXPECT_EQ(worker.model, trainer.model());
}

TEST_F(Faults, OfTwoRacingPublishersExactlyOneWins) {
  for (int round = 0; round < 20; ++round) {
    std::array<Publisher, 2> publishers = {Publisher(store), Publisher(store)};
    const std::array<Model, 2> models = {trainer.step(), trainer.step()};
    std::array<std::string, 2> errors;
    const auto race = [&](size_t i) {
      errors[i] = error_of([&] { publishers[i].publish(models[i].view(), round); });
    };
    std::thread other(race, 1);
    race(0);
    other.join();
    const size_t winner = errors[0] == "no error" ? 0 : 1;
    EXPECT_EQ(errors[winner], "no error");
    EXPECT_THAT(errors[1 - winner], testing::StartsWith("Conflict: another publisher"));
    EXPECT_EQ(newest(), models[winner]);
  }
}

TEST_F(Faults, APublisherThatEndsBeforeItsUploadNamesTheStep) {
  for (const bool is_flushed : {true, false}) {
    const auto stalled = std::make_shared<WatchedStore>(memory_store());
    std::vector<std::string> logged;
    const auto warn = [&](const std::string& message) { logged.push_back(message); };
    std::optional<Publisher> publisher;
    publisher.emplace(stalled, PublisherOptions{.background = true, .stream = {.warn = warn}});
    stalled->before = [&](std::string_view call, const std::string& /*key*/) {
      if (call == "put" && !is_flushed) pause_for(Seconds(60));
    };
    publisher->publish(Trainer().step().view(), 17);
    if (is_flushed) publisher->flush();
    publisher.reset();
    EXPECT_THAT(logged, testing::SizeIs(is_flushed ? 0 : 1));
    EXPECT_THAT(logged, testing::Each(testing::HasSubstr("before step 17")));
  }
}

TEST_F(Faults, StepsCoalesceBehindASlowLinkWithoutBlockingTheTrainer) {
  Publisher publisher(link, {.background = true, .keep_every_step = false});
  train(publisher, trainer, 1);
  publisher.flush();
  std::latch stuck(1);
  std::latch released(1);
  std::once_flag once;
  link->before = [&](std::string_view /*call*/, const std::string& /*key*/) {
    std::call_once(once, [&] { stuck.count_down(); });
    released.wait();
  };
  train(publisher, trainer, 1, 1);
  stuck.wait();
  train(publisher, trainer, 30, 2);
  released.count_down();
  const Version head = publisher.flush().value_or(Version());
  EXPECT_EQ(head.sequence, 3);
  EXPECT_EQ(head.step, 31);
  EXPECT_EQ(newest(), trainer.model());
}

TEST_F(Faults, ABackgroundPublisherIsExactWhateverTheTiming) {
  for (const bool keep_every_step : {false, true}) {
    store = memory_store();
    link = std::make_shared<WatchedStore>(store);
    link->before = [](std::string_view /*call*/, const std::string& /*key*/) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    };
    Publisher publisher(link,
                        {.background = true, .keep_every_step = keep_every_step, .retention = {}});
    const std::vector<Model> models = train(publisher, trainer, 200);
    publisher.flush();
    const StreamInfo info = verify(store);
    EXPECT_EQ(info.versions.back().step, 199);
    if (keep_every_step) {
      EXPECT_EQ(info.versions.size(), 200);
    }
    for (const Version& version : info.versions)
      ASSERT_EQ(version.digest, digest(models[version.step].view()));
  }
}

TEST_F(Faults, PatchesPassAnAnchorThatIsStillUploading) {
  Trainer large(200'000);
  Publisher publisher(link, {.background = true});
  train(publisher, large, 1);
  publisher.flush();
  std::latch released(1);
  std::latch passed(1);
  link->after = [&](std::string_view call, const std::string& key) {
    if (call == "put" && read_key(*store, key).size() > 100'000) released.wait();
    if (call == "create" && key.ends_with("000100")) passed.count_down();
  };
  train(publisher, large, 99, 1);
  passed.wait();
  released.count_down();
  publisher.flush();
  EXPECT_EQ(std::ranges::count(verify(store).links, 0, &Link::start), 2);
}

TEST_F(Faults, NoFailureOfBackgroundMaintenanceGoesUnreported) {
  for (const bool can_warn : {true, false}) {
    std::string warnings;
    const auto warn = [&](const std::string& message) {
      if (!can_warn) throw IoError("the log is full");
      warnings += message;
    };
    Publisher publisher(link,
                        {.background = true, .keep_every_step = false, .stream = {.warn = warn}});
    train(publisher, trainer, 1);
    publisher.flush();
    link->before = [](std::string_view call, const std::string& key) {
      if (call == "list" && key == "objects") throw std::runtime_error("not an Error");
    };
    publisher.publish(trainer.step().view(), 1, {.anchor = true});
    EXPECT_ERROR(publisher.flush(), can_warn ? "no error" : "the log is full");
    EXPECT_EQ(warnings.ends_with("not an Error"), can_warn);
    EXPECT_EQ(newest(), trainer.model());
    link->before = link->after;
  }
}

TEST_F(Faults, ACommitWaitsForNoFetchWhichThenCarriesOnFromIt) {
  Publisher publisher(store);
  train(publisher, trainer, 1);
  // The fetch stands still in a download, or else crawls through reading the weights.
  for (const bool in_download : {true, false}) {
    std::function<void()> hold = [] {};
    const Progress progress = [&](std::string_view stage, uint64_t, uint64_t) {
      if (stage == (in_download ? "downloading" : "verifying")) hold();
    };
    Worker worker(store, trainer.model(), {.stream = {.execution = {1, progress}}});
    worker.subscriber.sync();
    const Model first = train(publisher, trainer, 1).back();
    const StreamUpdate ready = worker.subscriber.fetch_current();
    train(publisher, trainer, 1);
    std::latch stuck(1);
    std::once_flag once;
    std::atomic<bool> committed = false;
    hold = [&] {
      std::call_once(once, [&] { stuck.count_down(); });
      while (!committed) pause_for(Seconds(0.001));
    };
    std::optional<StreamUpdate> next;
    std::thread fetching([&] { next = worker.subscriber.fetch(); });
    stuck.wait();
    ready.commit();
    EXPECT_EQ(worker.model, first);
    committed = true;
    fetching.join();
    next->commit();
    EXPECT_EQ(worker.model, trainer.model());
  }
}

TEST_F(Faults, AnUpdateIsStaleOnceItsWeightsAreFoundAltered) {
  Publisher publisher(store);
  train(publisher, trainer, 1);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  train(publisher, trainer, 1);
  const StreamUpdate early = worker.subscriber.fetch_current();
  worker.model["frozen"][0] ^= 1;
  const StreamUpdate repair = worker.subscriber.fetch_current();
  EXPECT_ERROR(early.commit(), "Conflict.*stale");
  repair.commit();
  EXPECT_EQ(worker.model, trainer.model());
}

TEST_F(Faults, AWorkerNeverFollowsAStaleHeadBackwards) {
  Publisher publisher(store);
  train(publisher, trainer, 2);
  const Bytes stale = read_key(*store, "head");
  train(publisher, trainer, 2);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  store->put("head", BlobView(stale));
  EXPECT_EQ(worker.subscriber.sync().version.sequence, 4);
  EXPECT_THAT(worker.warnings, testing::HasSubstr("offers version 2, but version 4 was seen"));
  train(publisher, trainer, 1);
  EXPECT_EQ(worker.subscriber.sync().version.sequence, 5);
}

TEST_F(Faults, AWorkerWaitsForDataThatShowsAfterItsHead) {
  Publisher publisher(store);
  train(publisher, trainer, 2);
  Worker worker(link, trainer.model());
  const std::string key = store->list("objects").back();
  const Bytes hidden = read_key(*store, key);
  store->remove(key);
  int misses = 0;
  link->after = [&](std::string_view /*call*/, const std::string& asked) {
    if (asked == key && ++misses == 5) store->put(key, BlobView(hidden));
  };
  worker.subscriber.sync();
  EXPECT_EQ(worker.model, trainer.model());
}

TEST_F(Faults, ARestartedTrainerMendsABrokenStream) {
  Publisher publisher(store);
  train(publisher, trainer, 3);
  for (const std::string& key : store->list("objects"))
    store->put(key, BlobView(as_bytes("damaged")));
  store->put("head", BlobView(as_bytes("damaged")));
  EXPECT_TRUE(Publisher(store).publish(trainer.step().view(), 3).is_anchor);
  EXPECT_EQ(newest(), trainer.model());
}

}  // namespace
}  // namespace weightpulse::test
