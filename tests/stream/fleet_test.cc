#include <weightpulse/internal/access.h>

#include "base/clock.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/fleet/lineage.h"
#include "stream/log/commit_log.h"
#include "support/cluster.h"

namespace weightpulse::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;

Report report_of(const std::string& name, uint64_t sequence) {
  return {{name, sequence}, "ab", wall_time(), wall_time()};
}

std::vector<WorkerStatus> workers_on(const WorkerRegistry& registry) {
  return workers_of(judge_reports(registry.reports(), nullptr));
}

void put_reports(Store& store, const std::string& key, const std::vector<Report>& reports) {
  WorkerRegistry registry;
  for (const Report& report : reports) registry.add(report);
  store.put(key, BlobView(registry.encode()));
}

auto is_worker(uint64_t sequence, const std::string& error = "") {
  using Text = testing::Matcher<std::string>;
  return AllOf(Field(&WorkerStatus::sequence, sequence),
               Field(&WorkerStatus::error, error.empty() ? Text("") : Text(HasSubstr(error))));
}

TEST(WorkerRegistry, KeepsTheNewestReportUntilItExpires) {
  SimulatedClock clock;
  WorkerRegistry registry;
  const Report early = report_of("a", 5);
  clock.now += 1;
  EXPECT_TRUE(registry.add(report_of("a", 3)));
  EXPECT_FALSE(registry.add(early));
  clock.now += 20;
  EXPECT_TRUE(registry.add(report_of("b", 7)));
  EXPECT_THAT(workers_on(registry),
              ElementsAre(Field(&WorkerStatus::lag, 4), Field(&WorkerStatus::lag, 0)));
  clock.now += 11;
  EXPECT_THAT(workers_on(registry), ElementsAre(is_worker(3, "it is dead"), is_worker(7)));
  EXPECT_FALSE(registry.add(report_of("b", 7)));
  clock.now += 29;
  EXPECT_THAT(workers_on(registry), ElementsAre(Field(&WorkerStatus::is_dead, true), is_worker(7)));
  clock.now += kReportExpiry.count() - 40;
  EXPECT_THAT(workers_on(registry), ElementsAre(is_worker(7, "it is dead")));
}

TEST(WorkerRegistry, CorrectsTheClockOfWhoeverHasJustSentIt) {
  SimulatedClock clock;
  WorkerRegistry registry;
  registry.add(report_of("a", 1));
  clock.now += 10;
  const Bytes sent = registry.encode();
  clock.now -= 3600;
  EXPECT_THAT(workers_on(WorkerRegistry::decode(sent, false)),
              ElementsAre(is_worker(1, "clock is wrong")));
  EXPECT_THAT(workers_on(WorkerRegistry::decode(sent, true)),
              ElementsAre(Field(&WorkerStatus::silence, Seconds(10))));
}

TEST(WorkerRegistry, IsBoundedAndFitsItsLimitWhenFull) {
  WorkerRegistry registry;
  for (size_t i = 0; i < kMaxWorkers + 5; ++i) {
    Report report =
        report_of(concat(10'000 + i, std::string(kMaxWorkerNameBytes - 5, '"')), UINT64_MAX);
    report.worker.error.assign(kMaxWorkerErrorBytes, '"');
    report.worker.time = -1.234567890123456e-300;
    report.worker.pause = Seconds(report.worker.time);
    report.made = report.worker.time;
    report.stream.assign(64, 'a');
    report.digest.assign(64, 'a');
    report.id.assign(2 * kWorkerIdBytes, 'a');
    report.has_ended = true;
    report.worker.bytes = UINT64_MAX;
    registry.add(report);
  }
  EXPECT_EQ(workers_on(WorkerRegistry::decode(registry.encode(), true)).size(), kMaxWorkers);
}

TEST(WorkerRegistry, PassesOnThatItWasFullUntilTheExtraWorkersExpire) {
  SimulatedClock clock;
  WorkerRegistry registry;
  const auto hear_from = [&](size_t count) {
    for (size_t i = 0; i < count; ++i) registry.add(report_of(concat(i), 1));
  };
  const auto overflows_at_a_relay = [&] {
    WorkerRegistry relay;
    relay.add(WorkerRegistry::decode(registry.encode(), true));
    return std::ranges::any_of(WorkerRegistry::decode(relay.encode(), true).reports(),
                               &Report::is_overflow);
  };
  hear_from(kMaxWorkers);
  EXPECT_FALSE(overflows_at_a_relay());
  EXPECT_TRUE(registry.add(report_of("extra", 1)));
  clock.now += 20;
  hear_from(kMaxWorkers);
  EXPECT_TRUE(overflows_at_a_relay());
  clock.now += 11;
  EXPECT_FALSE(overflows_at_a_relay());
  EXPECT_EQ(registry.reports().size(), kMaxWorkers);
}

TEST(WorkerRegistry, ShowsMalformedKeysAndTidiesExpiredOnes) {
  SimulatedClock clock;
  const auto store = memory_store();
  for (size_t i = 0; i < 2 * kMaxWorkers + 1; ++i)
    put_reports(*store, concat("workers/", i), {report_of(concat("old-", i), 1)});
  clock.now += kReportExpiry.count() + 1;
  put_reports(*store, "workers/new", {report_of("new", 1)});
  put_reports(*store, "workers/escape", {report_of("\x1b[2J", 1)});
  store->put("workers/junk", BlobView(as_bytes("[")));
  store->put("workers/empty", BlobView(Bytes()));
  WatchedStore no_deleting(store);
  no_deleting.before = [](std::string_view call, const std::string& /*key*/) {
    if (call == "remove") throw StoreError("forbidden");
  };
  const auto unreadable = is_worker(0, "cannot be read (CorruptData)");
  const auto expected =
      ElementsAre(Field(&WorkerStatus::name, "new"), unreadable, unreadable, unreadable);
  EXPECT_THAT(workers_on(read_registry(no_deleting, true)), expected);
  EXPECT_THAT(workers_on(read_registry(*store, true)), expected);
  EXPECT_EQ(store->list("workers").size(), 4);
}

TEST(WorkerRegistry, NamesakesCountAsTheOneFurthestBehindUnlessThatHasEnded) {
  struct Life {
    uint64_t sequence;
    bool has_ended;
  };
  const auto judged = [](const std::vector<Life>& lives) {
    SimulatedClock clock;
    WorkerRegistry registry;
    for (const auto [sequence, has_ended] : lives) {
      Report report = report_of("w", sequence);
      report.id = concat(sequence, sequence);
      report.has_ended = has_ended;
      registry.add(report);
      clock.now += 1;
    }
    return workers_on(WorkerRegistry::decode(registry.encode(), true));
  };
  EXPECT_THAT(judged({{1, false}, {2, false}}), ElementsAre(is_worker(1, "2 workers share")));
  EXPECT_THAT(judged({{2, false}, {1, false}}), ElementsAre(is_worker(1, "2 workers share")));
  EXPECT_THAT(judged({{1, true}, {2, false}}), ElementsAre(is_worker(2)));
  EXPECT_THAT(judged({{1, false}, {2, true}}), ElementsAre(is_worker(1)));
  EXPECT_THAT(judged({{2, true}, {1, true}}), ElementsAre(is_worker(1, "it is dead")));
}

TEST(WorkerRegistry, ARestartReplacesADeadWorkerAndItsKey) {
  SimulatedClock clock;
  const auto store = memory_store();
  for (const char* id : {"01", "02", "03"}) {
    clock.now += 31;
    Report report = report_of("w", 1);
    report.id = id;
    put_reports(*store, concat("workers/", id), {report});
  }
  EXPECT_THAT(workers_on(read_registry(*store, true)), ElementsAre(is_worker(1)));
  clock.now += 31;
  EXPECT_THAT(workers_on(read_registry(*store, true)), ElementsAre(is_worker(1, "it is dead")));
  EXPECT_THAT(store->list("workers"), ElementsAre("workers/03"));
}

TEST(WorkerRegistry, DeadWorkersLeaveRoomForTheLiving) {
  SimulatedClock clock;
  WorkerRegistry registry;
  for (size_t i = 0; i < kMaxWorkers; ++i) registry.add(report_of(concat(i), 1));
  clock.now += 31;
  EXPECT_TRUE(registry.add(report_of("new", 1)));
  EXPECT_TRUE(std::ranges::none_of(registry.reports(), &Report::is_overflow));
  EXPECT_EQ(workers_on(registry).back().name, "new");
}

/// A publisher whose store can be put back to its second version.
class Reports : public testing::Test {
 protected:
  Reports() {
    train(publisher, trainer, 2);
    backup = copy_of(*store);
  }

  /// What a worker that holds the store's head would send.
  Report current_report(const std::string& name) {
    const Record head = read_head(StreamContext(store, {}));
    return {{name, head.version.sequence}, head.stream, wall_time(), wall_time(), "01",
            head.version.digest.hex()};
  }
  /// The reports stay, as they would come again with the next heartbeat.
  void roll_back() {
    for (const std::string& key : keys_of(*store)) store->remove(key);
    for (const std::string& key : keys_of(*backup))
      store->put(key, BlobView(read_key(*backup, key)));
  }
  /// Its commits are dated a second from now.
  void publish_elsewhere(int steps) {
    SimulatedClock later;
    later.now =
        std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count() +
        1;
    Publisher rival(store);
    Trainer other(20'000, 2);
    train(rival, other, steps);
  }

  const std::shared_ptr<WatchedStore> store = std::make_shared<WatchedStore>(memory_store());
  std::shared_ptr<Store> backup;
  std::string warnings;
  Trainer trainer;
  Publisher publisher{
      store,
      {.stream = {.warn = [this](const std::string& message) { warnings += message + "\n"; }}}};
  const Seconds at_once{0};
};

TEST_F(Reports, AWorkerWhoseClockIsWrongStillHoldsTheTrainerBack) {
  train(publisher, trainer, 1, 2);
  const double now = wall_time();
  put_reports(*store, "workers/current", {current_report("current")});
  for (const double skew : {-3600.0, 3600.0}) {
    Report behind = current_report("skewed");
    behind.worker.sequence = 0;
    {
      SimulatedClock clock;
      behind.heard = clock.now = now + skew;
      WorkerRegistry registry;
      registry.add(behind);
      store->put("workers/skewed", BlobView(registry.encode(Seconds(std::max(0.0, -skew)))));
    }
    EXPECT_FALSE(publisher.wait_for(3, {}, at_once));
    EXPECT_EQ(publisher.workers().size(), 2);
  }
}

TEST(Fleet, AWorkerDatesItsReportsByATrainerWhoseClockIsAhead) {
  const auto store = memory_store();
  Trainer trainer;
  const double later = wall_time() + 3600;
  {
    SimulatedClock clock;
    clock.now = later;
    Publisher publisher(store);
    train(publisher, trainer, 1);
  }
  Worker(store, trainer.model(), {.name = "w"}).subscriber.sync();
  SimulatedClock clock;
  clock.now = later + 1;
  EXPECT_THAT(status(store).workers,
              ElementsAre(AllOf(Field(&WorkerStatus::sequence, 1),
                                Field(&WorkerStatus::silence, testing::Lt(Seconds(2))))));
}

TEST_F(Reports, WaitingNeverEndsBecauseAWorkerDied) {
  Report behind = current_report("behind");
  train(publisher, trainer, 1);
  Report done = current_report("done");
  behind.heard = done.heard = wall_time() - 31;
  put_reports(*store, "workers/dead", {behind, done});
  put_reports(*store, "workers/alive", {current_report("alive")});
  EXPECT_FALSE(publisher.wait_for(3, {}, at_once));
  EXPECT_THAT(warnings, HasSubstr("\"behind\": it is dead"));
  EXPECT_FALSE(publisher.wait_for(3, 2, at_once));
  EXPECT_TRUE(publisher.wait_for(3, 1, at_once));

  EXPECT_THROW(forget(store, {"behind", "alive"}), Conflict);
  EXPECT_THAT(forget(store, {"behind"}), ElementsAre("behind"));
  put_reports(*store, "workers/dead", {behind, done});  // As a relay would.
  EXPECT_THAT(publisher.workers(), ElementsAre(is_worker(3), is_worker(3, "it is dead")));
  EXPECT_TRUE(publisher.wait_for(3, {}, at_once));

  behind.heard = wall_time();
  behind.made += 1;
  put_reports(*store, "workers/back", {behind});
  EXPECT_FALSE(publisher.wait_for(3, {}, at_once));
}

TEST_F(Reports, AVersionThatARollbackUndidCountsForNothing) {
  train(publisher, trainer, 1, 2);
  put_reports(*store, "workers/w", {current_report("w")});
  EXPECT_TRUE(publisher.wait_for(3, 1, at_once));
  roll_back();
  EXPECT_ERROR(publisher.wait_for(3, 1, at_once), "Conflict.*wiped or replaced");

  // The stream is behind the worker, then level with it, and then ahead.
  for (uint64_t newest = 2; newest <= 4; ++newest) {
    Publisher restarted(store);
    for (uint64_t sequence = 1; sequence <= newest; ++sequence)
      EXPECT_FALSE(restarted.wait_for(sequence, 1, at_once));
    const auto undone =
        ElementsAre(AllOf(is_worker(0, "rollback"), Field(&WorkerStatus::lag, newest)));
    EXPECT_THAT(restarted.workers(), undone);
    EXPECT_THAT(status(store).workers, undone);
    train(restarted, trainer, 1);
  }
}

TEST_F(Reports, WaitingThrowsOnceTheStreamIsAnothers) {
  publish_elsewhere(1);
  put_reports(*store, "workers/w", {current_report("w")});
  for (const uint64_t sequence : {2, 3, 4})
    EXPECT_ERROR(publisher.wait_for(sequence, 1, at_once), "Conflict.*another publisher");
  EXPECT_THAT(publisher.workers(), ElementsAre(is_worker(0, "not the stream's")));

  store->redirect(memory_store());
  EXPECT_ERROR(publisher.wait_for(2, 1, at_once), "Conflict.*wiped or replaced");
  Publisher unused(store);
  publish_elsewhere(2);
  put_reports(*store, "workers/w", {current_report("w")});
  EXPECT_ERROR(publisher.wait_for(2, 1, at_once), "Conflict.*wiped or replaced");
  EXPECT_ERROR(unused.wait_for(2, 1, at_once), "Conflict.*another publisher");
}

TEST_F(Reports, AnOwnVersionCountsThoughItIsPrunedOrTheHeadIsSetBack) {
  put_reports(*store, "workers/w", {current_report("w")});
  train(publisher, trainer, 2, 2);
  EXPECT_TRUE(Publisher(store).wait_for(2, 1, at_once));
  store->remove("versions/000000000002");
  store->put("head", BlobView(read_key(*store, "versions/000000000001")));
  EXPECT_TRUE(publisher.wait_for(2, 1, at_once));
  EXPECT_FALSE(publisher.wait_for(3, 1, at_once));
  EXPECT_FALSE(Publisher(store).wait_for(2, 1, at_once));
}

TEST_F(Reports, OneWithNoDigestIsShownButNotCounted) {
  Report old = current_report("w");
  old.id = old.digest = "";
  put_reports(*store, "workers/w", {old});
  EXPECT_THAT(publisher.workers(), ElementsAre(is_worker(2, "upgrade the worker")));
  for (int i = 0; i < 2; ++i) EXPECT_FALSE(publisher.wait_for(2, 1, at_once));
  EXPECT_THAT(warnings, testing::MatchesRegex("wait_for does not count[^\n]*no digest[^\n]*\n"));
}

TEST_F(Reports, OneThatCannotBeReadIsAWorkerThatIsBehind) {
  put_reports(*store, "workers/good", {current_report("good")});
  const std::vector<std::function<void()>> faults = {
      [] { throw IoError("permission denied"); },
      [] { throw StoreError("the server answered 500"); }, [&] { store->remove("workers/bad"); },
      [&] { store->put("workers/bad", BlobView(as_bytes("{"))); }};
  for (const std::function<void()>& fault : faults) {
    store->before = [&](std::string_view call, const std::string& key) {
      if (call == "list") put_reports(*store, "workers/bad", {current_report("bad")});
      if (call == "get" && key == "workers/bad") fault();
    };
    EXPECT_TRUE(publisher.wait_for(2, 1, at_once));
    EXPECT_FALSE(publisher.wait_for(2, 2, at_once));
    EXPECT_FALSE(publisher.wait_for(2, {}, at_once));
    EXPECT_THAT(status(store).workers, ElementsAre(is_worker(2), is_worker(0, "cannot be read")));
    EXPECT_NO_THROW(prune(store, {}));
  }
  store->before = [](std::string_view call, const std::string& /*key*/) {
    if (call == "list") throw StoreError("no right to list");
  };
  EXPECT_THAT(status(store).workers, ElementsAre(is_worker(0, "no right to list")));
}

TEST_F(Reports, NothingIsReachedPastTheLimit) {
  std::vector<Report> crowd(kMaxWorkers, current_report(""));
  for (size_t i = 0; i < crowd.size(); ++i) crowd[i].worker.name = concat(i);
  put_reports(*store, "workers/crowd", crowd);
  EXPECT_TRUE(publisher.wait_for(2, kMaxWorkers, Seconds(60)));
  put_reports(*store, "workers/extra", {current_report("extra")});
  EXPECT_FALSE(publisher.wait_for(2, {}, at_once));
  EXPECT_FALSE(publisher.wait_for(2, 1, at_once));
  EXPECT_THAT(warnings, HasSubstr("limit of 5000"));
  EXPECT_THAT(status(store).workers, testing::Contains(is_worker(0, "limit of 5000")));
  EXPECT_ERROR(publisher.wait_for(2, kMaxWorkers + 1), "InvalidArgument.*5000");
}

TEST_F(Reports, AWorkerThatIsBehindIsNotHiddenByItsNamesake) {
  std::optional<Worker> stuck(std::in_place, store, trainer.model(),
                              SubscriberOptions{.name = "w"});
  Worker live(store, trainer.model(), {.name = "w"});
  stuck->subscriber.sync();
  train(publisher, trainer, 1, 2);
  live.subscriber.sync();
  const auto held = [&] {
    std::multiset<uint64_t> sequences;
    for (const Report& report : read_registry(*store).reports())
      sequences.insert(report.worker.sequence);
    return sequences;
  };
  while (held() != std::multiset<uint64_t>{2, 3}) pause_for(Seconds(0.005));
  EXPECT_TRUE(publisher.wait_for(2, 1, at_once));
  EXPECT_FALSE(publisher.wait_for(2, 2, at_once));
  EXPECT_FALSE(publisher.wait_for(3, 1, at_once));
  EXPECT_FALSE(publisher.wait_for(3, {}, at_once));
  EXPECT_THAT(warnings, HasSubstr("2 workers share this name"));
  stuck.reset();
  EXPECT_THAT(publisher.workers(), ElementsAre(is_worker(3)));
}

TEST_F(Reports, EverySyncOfAFolderIsOneWorker) {
  const TemporaryFolder folder;
  sync(store, folder / "a", {.subscriber = {.name = "w"}});
  train(publisher, trainer, 1, 2);
  sync(store, folder / "./a/", {.subscriber = {.name = "w"}});
  EXPECT_THAT(publisher.workers(), ElementsAre(is_worker(3)));
  EXPECT_EQ(store->list("workers").size(), 1);
  train(publisher, trainer, 1, 3);
  sync(store, folder / "b", {.subscriber = {.name = "w"}});
  EXPECT_THAT(publisher.workers(), ElementsAre(is_worker(3, "2 workers share")));
}

TEST_F(Reports, AWorkerNeverKeepsAnUndoneVersionInSilence) {
  const TemporaryFolder folder;
  train(publisher, trainer, 2, 2);
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  sync(store, folder / "model");
  const auto engine_at_4 = [&](const char* copy) {
    EngineSubscriber engine(store, {folder / copy});
    engine.fetch().value().commit([] {});
    return engine;
  };
  EngineSubscriber level = engine_at_4("level");
  EngineSubscriber passed = engine_at_4("passed");
  const Bytes undone_head = read_key(*store, "head");
  const auto newest_digest = [&] { return status(store).head.digest; };

  roll_back();
  EXPECT_FALSE(worker.subscriber.fetch());
  publish_elsewhere(1);
  EXPECT_ERROR(std::ignore = worker.subscriber.fetch(), "TrustError.*published after a rollback");
  EXPECT_ERROR(worker.subscriber.sync(), "TrustError.*published after a rollback");
  EXPECT_ERROR(sync(store, folder / "model"), "TrustError.*published after a rollback");

  publish_elsewhere(1);
  const Digest fourth = newest_digest();
  worker.subscriber.fetch().value().commit();
  EXPECT_EQ(digest(worker.model.view()), fourth);
  EXPECT_EQ(level.fetch(at_once, {.sequence = 4}).value().info().version.digest, fourth);

  const Bytes head = read_key(*store, "head");
  store->put("head", BlobView(undone_head));
  EXPECT_ERROR(worker.subscriber.sync(), "TrustError.*published after a rollback");
  store->put("head", BlobView(head));
  publish_elsewhere(2);
  const std::string key = "versions/000000000004";
  const Bytes record = read_key(*store, key);
  store->remove(key);
  EXPECT_ERROR(std::ignore = passed.fetch(at_once, {.sequence = 4}), "NotFound");
  store->put(key, BlobView(record));
  EXPECT_EQ(passed.fetch(at_once, {.sequence = 4}).value().info().version.digest, fourth);
}

TEST(Fleet, EveryRankGetsTheSameAnswers) {
  const auto store = memory_store();
  Trainer trainer;
  Cluster cluster(3, store, {.background = true});
  Worker worker(store, trainer.model(), {.name = "w"});
  ASSERT_THAT(cluster.publish(trainer.step(), 0), kAllFine);
  EXPECT_THAT(cluster.on_each([&](unsigned rank) {
    ShardedPublisher& publisher = cluster.publisher(rank);
    EXPECT_FALSE(publisher.wait_for(1, 1, Seconds(0.05)));
    if (rank == 2) worker.subscriber.sync(Seconds(30));
    EXPECT_TRUE(publisher.wait_for(1, 1, Seconds(30)));
    EXPECT_THAT(publisher.workers(), ElementsAre(Field(&WorkerStatus::sequence, 1)));
    publisher.publish(cluster.shards(trainer.model(), rank), 1,
                      {.metadata = concat("[", rank, "]")});
    EXPECT_EQ(publisher.flush().value_or(Version()).metadata, "[0]");
  }),
              kAllFine);
}

TEST(Fleet, ACallThatFailsGivesItsReportTimeToArrive) {
  const auto store = std::make_shared<WatchedStore>(memory_store());
  Trainer trainer;
  Publisher publisher(store);
  train(publisher, trainer, 1);
  store->before = [](std::string_view call, const std::string& /*key*/) {
    if (call == "put") pause_for(Seconds(0.02));
  };
  Worker worker(store, trainer.model(), {.name = "w"});
  const auto started = Clock::now();
  EXPECT_ERROR(std::ignore = worker.subscriber.fetch_current(Seconds(0), {.tag = "absent"}),
               "NotFound");
  // On a busy machine, the call may have run out of that time.
  if (Clock::now() - started < Seconds(0.25)) {
    EXPECT_THAT(status(store).workers, ElementsAre(is_worker(0, "NotFound")));
  }
}

TEST(Fleet, RanksThatComeEarlyDoNotHoldUpTheUploadThatALateRankAwaits) {
  for (const bool flushes : {true, false}) {
    const auto store = memory_store();
    Trainer trainer;
    std::atomic<bool> is_open = false;
    Cluster cluster(2, store, {.background = true, .keep_every_step = false});
    cluster.stores[0]->before = [&](std::string_view call, const std::string& /*key*/) {
      while (call == "create" && !is_open) pause_for(Seconds(0.005));
    };
    ASSERT_THAT(cluster.publish(trainer.step(), 0), kAllFine);
    ASSERT_THAT(cluster.publish(trainer.step(), 1), kAllFine);
    Worker worker(store, trainer.model());
    EXPECT_THAT(cluster.on_each([&](unsigned rank) {
      if (rank == 1) {
        pause_for(Seconds(0.5));
        is_open = true;
        EXPECT_NO_THROW(worker.subscriber.fetch_current(Seconds(10), {.sequence = 2}).commit());
      }
      if (!flushes) std::ignore = cluster.publisher(rank).wait_for(2, 1, Seconds(0));
      cluster.publisher(rank).flush();
    }),
                kAllFine);
  }
}

TEST(Fleet, WaitingThrowsAFailedUploadAndTheBacklogCountsSteps) {
  const auto store = std::make_shared<WatchedStore>(memory_store());
  Trainer trainer;
  Publisher publisher(store, {.background = true, .keep_every_step = false});
  train(publisher, trainer, 1);
  publisher.flush();
  std::atomic<bool> is_held = true;
  store->before = [&](std::string_view call, const std::string& /*key*/) {
    if (call != "put") return;
    while (is_held) pause_for(Seconds(0.005));
    throw StoreError("the link is down");
  };
  train(publisher, trainer, 4, 1);
  EXPECT_EQ(publisher.backlog(), 4);
  is_held = false;
  EXPECT_ERROR(publisher.wait_for(2), "StoreError.*the link is down");
  EXPECT_EQ(publisher.backlog(), 0);
}

TEST(Fleet, AWorkerThatCannotReportStillSyncs) {
  const auto store = std::make_shared<WatchedStore>(memory_store());
  Trainer trainer;
  Publisher publisher(store);
  store->before = [](std::string_view /*call*/, const std::string& key) {
    if (is_report_key(key)) throw StoreError("forbidden");
  };
  Worker worker(store, trainer.model(), {.name = "w"});
  for (int step = 0; step < 3; ++step) {
    train(publisher, trainer, 1, step);
    worker.subscriber.sync();
    EXPECT_EQ(worker.model, trainer.model());
  }
  Internal::stop_download(worker.subscriber);
  EXPECT_THAT(worker.warnings, testing::MatchesRegex("cannot report[^\n]*forbidden\n"));
}

TEST(Fleet, AProbeFailsOnceNothingMoves) {
  const Probe probe("127.0.0.1:0", Seconds(1));
  const auto asker = open_store(probe.url(), {Seconds(0.1)});
  while (error_of([&] { asker->get("health", {}); }) == "no error") pause_for(Seconds(0.05));
  EXPECT_ERROR(asker->get("health", {}), "503");
  probe.watching({}).progress("following", 1, 1);
  EXPECT_TRUE(asker->get("health", {}));
}

}  // namespace
}  // namespace weightpulse::test
