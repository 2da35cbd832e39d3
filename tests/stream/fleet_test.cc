#include "base/clock.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/fleet/board.h"
#include "support/cluster.h"

namespace weightpulse::test {
namespace {

using testing::ElementsAre;
using testing::Field;

Report report_of(const std::string& name, uint64_t sequence) {
  return {{name, sequence}, "ab", wall_time(), wall_time()};
}

TEST(Board, KeepsTheNewestReportUntilItExpires) {
  SimulatedClock clock;
  Board board;
  const Report early = report_of("a", 5);
  clock.now += 1;
  EXPECT_TRUE(board.add(report_of("a", 3)));
  EXPECT_FALSE(board.add(early));
  clock.now += 20;
  EXPECT_TRUE(board.add(report_of("b", 7)));
  EXPECT_THAT(board.workers(nullptr),
              ElementsAre(Field(&WorkerStatus::lag, 4), Field(&WorkerStatus::lag, 0)));
  clock.now += 11;
  EXPECT_THAT(board.workers(nullptr), ElementsAre(Field(&WorkerStatus::name, "b")));
  EXPECT_FALSE(board.add(report_of("b", 7)));
  clock.now += 29;
  EXPECT_EQ(board.workers(nullptr).size(), 1);
}

TEST(Board, CorrectsTheClockOfWhoeverHasJustSentIt) {
  SimulatedClock clock;
  Board board;
  board.add(report_of("a", 1));
  clock.now += 10;
  const Bytes sent = board.encode();
  clock.now -= 3600;
  EXPECT_TRUE(Board::decode(sent, false).is_empty());
  EXPECT_THAT(Board::decode(sent, true).workers(nullptr),
              ElementsAre(Field(&WorkerStatus::silence, Seconds(10))));
}

TEST(Board, IsBoundedAndFitsItsLimitWhenFull) {
  Board board;
  for (size_t i = 0; i < kMaxWorkers + 5; ++i) {
    Report report =
        report_of(concat(10'000 + i, std::string(kMaxWorkerNameBytes - 5, '"')), UINT64_MAX);
    report.worker.error.assign(kMaxWorkerErrorBytes, '"');
    report.worker.time = -1.234567890123456e-300;
    report.worker.pause = Seconds(report.worker.time);
    report.stream.assign(64, 'a');
    board.add(report);
  }
  EXPECT_EQ(Board::decode(board.encode(), true).workers(nullptr).size(), kMaxWorkers);
}

TEST(Board, PassesOverMalformedKeysAndTidiesExpiredOnes) {
  SimulatedClock clock;
  const auto store = memory_store();
  const auto put = [&](const std::string& key, const Report& report) {
    Board board;
    board.add(report);
    store->put(key, BlobView(board.encode()));
  };
  put("workers/old", report_of("old", 1));
  clock.now += 31;
  put("workers/new", report_of("new", 1));
  put("workers/escape", report_of("\x1b[2J", 1));
  store->put("workers/junk", BlobView(as_bytes("[")));
  store->put("workers/empty", BlobView(Bytes()));
  WatchedStore no_deleting(store);
  no_deleting.before = [](std::string_view call, const std::string& /*key*/) {
    if (call == "remove") throw StoreError("forbidden");
  };
  EXPECT_FALSE(read_board(no_deleting, true).is_empty());
  EXPECT_THAT(read_board(*store, true).workers(nullptr),
              ElementsAre(Field(&WorkerStatus::name, "new")));
  EXPECT_FALSE(store->get("workers/old", {}));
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
    publisher.publish(cluster.shards(trainer.model(), rank), 1, false, concat("[", rank, "]"));
    EXPECT_EQ(publisher.flush().value_or(Version()).metadata, "[0]");
  }),
              kAllFine);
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
  worker.subscriber.stop_download();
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

TEST(Released, StructuredBindingsGiveTheFieldsOfTheRelease) {
  Synced synced = {{7}};
  auto& [version, bytes, patches, from_anchor, repaired] = synced;
  bytes = 3;
  const auto [sequence, digest, step, time] = version;
  const auto& [a, b, c, d, e, f, g, elements] = Published{.elements = 5};
  const auto [id, tensors, versions, links, dense, join, is_signed, is_encrypted] = StreamInfo{"x"};
  EXPECT_EQ(std::tuple(sequence, synced.bytes, elements, id), std::tuple(7, 3, 5, "x"));
}

}  // namespace
}  // namespace weightpulse::test
