// Patches and anchors that are coded after `publish` has returned.
#include "base/clock.h"
#include "base/interrupt.h"
#include "support/cluster.h"
#include "support/gpu.h"

namespace weightpulse::test {
namespace {

/// Stops threads at the first cell that they code, for as long as it is shut.
class CodingGate {
 public:
  Progress progress() {
    return [this](std::string_view stage, uint64_t, uint64_t) {
      std::unique_lock lock(mutex_);
      if (!shut_to_.contains(std::string(stage))) return;
      ++stopped_;
      changed_.notify_all();
      EXPECT_TRUE(wait_until(
          changed_, lock, [&] { return shut_to_.empty(); }, deadline_after(Seconds(60))));
    };
  }
  void shut(std::set<std::string> stages = {"coding", "compressing"}) {
    const std::scoped_lock lock(mutex_);
    shut_to_ = std::move(stages);
    stopped_ = 0;
    changed_.notify_all();
  }
  void open() { shut({}); }
  bool has_stopped(unsigned threads, Seconds timeout = Seconds(60)) {
    std::unique_lock lock(mutex_);
    return wait_until(changed_, lock, [&] { return stopped_ >= threads; }, deadline_after(timeout));
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<std::string> shut_to_;
  unsigned stopped_ = 0;
};

/// The number of ranks, and whether the snapshot is on the GPU.
class DeferredCoding : public testing::TestWithParam<std::tuple<unsigned, bool>> {
 protected:
  std::vector<std::string> publish(int64_t step) {
    trained_.load(versions_.emplace_back(trainer_.step()));
    return cluster_.on_each([&](unsigned rank) {
      std::vector<Shard> shards = cluster_.shards(trainer_.model(), rank);
      for (size_t t = 0; t < shards.size(); ++t) {
        shards[t].data = trained_.target()[t].data.subspan(shards[t].offset, shards[t].data.size());
        shards[t].device = trained_.target()[t].device;
      }
      const auto streaming = [&](Intake& intake) {
        for (const Shard& shard : shards) intake.add({shard});
      };
      ShardedPublisher& own = cluster_.publisher(rank);
      published_[rank] = step % 3 == 2 ? own.publish(streaming, step) : own.publish(shards, step);
    });
  }

  const unsigned ranks_ = std::get<0>(GetParam());
  CodingGate gate_;
  Trainer trainer_;
  const GpuModel trained_{trainer_.model()};
  std::vector<Model> versions_;
  std::shared_ptr<Store> store_ = memory_store();
  Cluster cluster_{ranks_,
                   store_,
                   {.background = true,
                    .stream = {.execution = {1, gate_.progress()}},
                    .diff_on_device = std::get<1>(GetParam())}};
  std::vector<Published> published_ = std::vector<Published>(ranks_);
};

INSTANTIATE_TEST_SUITE_P(Trainers, DeferredCoding,
                         testing::Combine(testing::Values(1, 3), testing::Bool()));

TEST_P(DeferredCoding, TheOptimizerMayRunBeforeAnythingIsCoded) {
  Worker worker(store_, trainer_.model());
  for (int step = 0; step < 4; ++step) {
    SCOPED_TRACE(step);
    gate_.shut();
    EXPECT_THAT(publish(step), kAllFine);
    trained_.load(scrambled(trainer_.model(), step));
    EXPECT_TRUE(gate_.has_stopped(ranks_));
    for (const Published& own : published_) {
      EXPECT_EQ(own.digest, digest(trainer_.model().view()));
      EXPECT_FALSE(own.bytes.is_known());
      if (step != 0) {
        EXPECT_EQ(own.changed, diff(versions_[step - 1].view(), versions_[step].view()).changed());
      }
    }
    gate_.open();
    // One rank asks before the commit, and the others after it.
    const uint64_t early = published_.back().bytes;
    EXPECT_THAT(cluster_.flush(), kAllFine);
    EXPECT_EQ(worker.subscriber.sync().bytes, early);
    for (const Published& own : published_) EXPECT_EQ(own.bytes, early);
    EXPECT_EQ(worker.model, trainer_.model());
  }
}

TEST_P(DeferredCoding, StepsGoOnWhileAPeriodicAnchorIsEncoded) {
  EXPECT_THAT(publish(0), kAllFine);
  EXPECT_THAT(cluster_.flush(), kAllFine);
  gate_.shut({"compressing"});
  int step = 1;
  while (!gate_.has_stopped(ranks_, Seconds(0))) ASSERT_THAT(publish(step++), kAllFine);
  for (int more = 0; more < 3; ++more) EXPECT_THAT(publish(step++), kAllFine);
  gate_.open();
  EXPECT_THAT(cluster_.flush(), kAllFine);

  std::vector<Link> links = inspect(store_).links;
  std::erase_if(links, [](const Link& link) { return link.start != 0 || link.end == 1; });
  const uint64_t anchored = links.at(0).end;
  EXPECT_LE(anchored + 3, versions_.size());
  Worker late(store_, trainer_.model());
  const StreamUpdate update = late.subscriber.fetch_current(Seconds(0), {.sequence = anchored});
  update.commit();
  EXPECT_EQ(update.info().patches, 0);
  EXPECT_EQ(late.model, versions_[anchored - 1]);
}

TEST_P(DeferredCoding, AnyFailureInTheBackgroundReachesEveryRankAndLosesNothing) {
  EXPECT_THAT(publish(0), kAllFine);
  EXPECT_THAT(cluster_.flush(), kAllFine);
  Worker worker(store_, trainer_.model());
  int step = 1;
  for (const std::shared_ptr<WatchedStore>& store : cluster_.stores) {
    for (int failing = 0, puts = 1; puts > failing; ++failing) {
      SCOPED_TRACE(step);
      std::atomic<int> count = 0;
      store->before = [&](std::string_view call, const std::string& key) {
        if (call == "put" && key.starts_with("objects") && count++ == failing)
          throw StoreError("refused");
      };
      EXPECT_THAT(publish(step++), testing::Each(testing::ContainsRegex("^no error|refused")));
      cluster_.flush();
      store->before = store->after;
      puts = count > failing ? failing + 2 : 0;
      EXPECT_EQ(worker.subscriber.sync().version.digest == digest(trainer_.model().view()),
                puts == 0);
      EXPECT_THAT(publish(step++), kAllFine);
      EXPECT_THAT(cluster_.flush(), kAllFine);
      worker.subscriber.sync();
      EXPECT_EQ(worker.model, trainer_.model());
    }
  }
}

TEST(ShardedUploads, AreNotTakenForEndedWhileTheTrainerWaitsForWorkers) {
  const auto store = memory_store();
  Cluster cluster(2, store, {.background = true});
  cluster.stores[1]->before = [](std::string_view call, const std::string&) {
    if (call == "put") pause_for(Seconds(0.05));
  };
  Trainer trainer(2'000'000);
  for (int step = 0; step < 12; ++step) {
    const Model& model = trainer.step();
    EXPECT_THAT(cluster.on_each([&](unsigned rank) {
      ShardedPublisher& own = cluster.publisher(rank);
      const uint64_t sequence = own.publish(cluster.shards(model, rank), step).sequence;
      if (rank == 1) pause_for(Seconds(0.0001 * step));
      EXPECT_FALSE(own.wait_for(sequence, 1, Seconds(0)));
      EXPECT_EQ(own.flush().value().sequence, step + 1);
    }),
                kAllFine);
  }
}

TEST(DeferredManifests, OneThatTheStoreAltersMakesNoVersion) {
  const auto store = memory_store();
  Cluster cluster(2, store, {.background = true});
  // Rank 0 reads nothing until the other rank's objects have been altered.
  std::mutex altering;
  cluster.stores[1]->before = [&](std::string_view call, const std::string&) {
    if (call == "put") altering.lock();
  };
  cluster.stores[1]->after = [&](std::string_view call, const std::string& key) {
    if (call != "put") return;
    Bytes bytes = read_key(*store, key);
    ++bytes.front();
    store->put(key, BlobView(bytes));
    altering.unlock();
  };
  const auto guarded = std::make_shared<WatchedStore>(store);
  guarded->before = [&](std::string_view, const std::string&) { altering.lock(); };
  guarded->after = [&](std::string_view, const std::string&) { altering.unlock(); };
  cluster.stores[0]->redirect(guarded);
  const Trainer trainer;
  std::vector<std::string> errors = cluster.on_each([&](unsigned rank) {
    cluster.publisher(rank).publish(cluster.shards(trainer.model(), rank), 0, {.anchor = true});
  });
  if (errors.front() == "no error") errors = cluster.flush();
  EXPECT_THAT(errors, testing::Each(testing::ContainsRegex("^CorruptData.*rank 1 left.*altered")));
  EXPECT_FALSE(store->get("head", {}));
}

}  // namespace
}  // namespace weightpulse::test
