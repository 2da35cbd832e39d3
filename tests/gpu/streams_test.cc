#include "support/cluster.h"
#include "support/gpu.h"

namespace weightpulse::test {
namespace {

/// Whether the snapshot is on the GPU.
class GpuStreams : public testing::TestWithParam<bool> {
 protected:
  GpuStreams() {
    warm_up(0);
    warm_up(1);
    options_.diff_on_device = GetParam();
  }

  void expect_stream_holds(const Model& model) const {
    Model held = scrambled(model, 1);
    Subscriber(store_, held.target()).sync();
    EXPECT_EQ(held, model);
  }

  /// The cluster's shards of `model`, but in the memory of `far`.
  static std::vector<Shard> shards_on(const GpuModel& far, const Cluster& cluster,
                                      const Model& model, unsigned rank) {
    std::vector<Shard> shards = cluster.shards(model, rank);
    for (size_t t = 0; t < shards.size(); ++t) {
      shards[t].data = far.target()[t].data.subspan(shards[t].offset, shards[t].data.size());
      shards[t].device = far.target()[t].device;
    }
    return shards;
  }

  std::shared_ptr<Store> store_ = memory_store();
  PublisherOptions options_;
  StandInCounters& counters_ = *stand_in_counters();
};

INSTANTIATE_TEST_SUITE_P(Snapshots, GpuStreams, testing::Bool());

TEST_P(GpuStreams, ATrainerAndAWorkerStayIdenticalThroughRestartsAndDamage) {
  Trainer trainer(1'200'000);
  const GpuModel trained(trainer.model(), 2, {0, 1});
  const GpuModel served(scrambled(trainer.model(), 1), 6, {1, 0});
  Subscriber subscriber(store_, served.target());
  std::optional<Publisher> publisher;
  for (int step = 0; step < 9; ++step) {
    SCOPED_TRACE(step);
    if (step % 4 == 0) publisher.emplace(store_, options_);
    const Model model = step == 5 ? scrambled(trainer.model(), 2) : trainer.step();
    trained.load(model);
    const auto streaming = [&](Intake& intake) {
      for (const Tensor& tensor : trained.view()) intake.add({tensor});
    };
    const Published published = step % 3 == 1 ? publisher->publish(streaming, step)
                                              : publisher->publish(trained.view(), step);
    EXPECT_EQ(published.digest, digest(model.view()));
    EXPECT_EQ(published.is_anchor, step == 0);
    if (step == 7) served.load(scrambled(model, 3));
    EXPECT_EQ(subscriber.sync().repaired, step == 7);
    EXPECT_EQ(served.read(), model);
  }
}

TEST_P(GpuStreams, ARoutineStepBringsOnlyChangesToTheHost) {
  Trainer trainer(4'000'000);
  const GpuModel trained(trainer.model());
  const GpuModel served(trainer.model());
  const auto size = static_cast<int64_t>(trained.view()[1].data.size());
  const StandInCounters idle = counters_;
  Publisher publisher(store_, options_);
  Subscriber subscriber(store_, served.target());
  publisher.publish(trained.view(), 0);
  subscriber.sync();
  EXPECT_NEAR(counters_.held - idle.held, GetParam() ? size : 0, 1000);
  EXPECT_NEAR(counters_.pinned - idle.pinned, GetParam() ? 0 : size, 1000);

  trained.load(trainer.step());
  StandInCounters before = counters_;
  const auto changes = static_cast<int64_t>(publisher.publish(trained.view(), 1).changed);
  constexpr int64_t kForCells = 5 * 1000;
  EXPECT_LE(counters_.to_host - before.to_host, 6 * changes + kForCells);
  EXPECT_LE(counters_.to_gpu - before.to_gpu, (GetParam() ? 0 : size) + kForCells);

  before = counters_;
  std::optional<StreamUpdate> update;
  EXPECT_LE(traffic_of([&] { update = subscriber.fetch(); }), 6 * changes + kForCells);
  EXPECT_LE(counters_.held - before.held, 4 * changes + kForCells);
  before = counters_;
  EXPECT_EQ(traffic_of([&] { update->commit(); }), 0);
  EXPECT_EQ(counters_.allocations, before.allocations);
  EXPECT_EQ(served.read(), trainer.model());
}

TEST_P(GpuStreams, AFetchFreesTheLastCommittedUpdateAndNoOther) {
  Trainer trainer;
  const GpuModel served(trainer.model());
  Publisher publisher(store_, options_);
  Subscriber subscriber(store_, served.target());
  publisher.publish(trainer.model().view(), 0);
  subscriber.sync();
  publisher.publish(trainer.step().view(), 1);
  const int64_t idle = counters_.held;
  const StreamUpdate update = subscriber.fetch().value();
  const int64_t waiting = counters_.held;
  EXPECT_GT(waiting, idle);
  EXPECT_TRUE(subscriber.fetch());
  update.commit();
  EXPECT_EQ(counters_.held, waiting);
  EXPECT_FALSE(update.changes("layer.weight").positions.empty());

  EXPECT_FALSE(subscriber.fetch());
  EXPECT_EQ(counters_.held, idle);
  EXPECT_ERROR(update.changes("layer.weight"), "^Conflict.*before the next fetch");
  update.commit();
  EXPECT_EQ(served.read(), trainer.model());
}

TEST_P(GpuStreams, FailedUploadsAndWaitingStepsLeaveTheSnapshotRight) {
  Trainer trainer;
  const GpuModel trained(trainer.model());
  const auto watched = std::make_shared<WatchedStore>(store_);
  options_.background = true;
  Publisher publisher(watched, options_);
  for (int step = 0; step < 40; ++step) {
    trained.load(trainer.step());
    if (step % 10 == 5) {
      publisher.flush();
      watched->before = [](const auto&...) { throw StoreError("refused"); };
      EXPECT_ERROR((publisher.publish(trained.view(), step), publisher.flush()), "refused");
      watched->before = watched->after;
      trained.load(trainer.step());
    }
    EXPECT_EQ(publisher.publish(trained.view(), step).is_anchor, step == 0);
  }
  publisher.flush();
  expect_stream_holds(trainer.model());
}

TEST_P(GpuStreams, WeightsThatChangeDuringAPublishAreNeverSentTorn) {
  /// Overwrites some weights once the kernels have run so many phases.
  struct Meddler {
    static void run(void* given) {
      Meddler& self = *static_cast<Meddler*>(given);
      if (self.phases-- == 0) std::ranges::copy(self.bytes, self.weights.begin());
    }
    int phases;
    Bytes bytes;
    MutableByteView weights;
  };
  Trainer trainer(16'000);
  const GpuModel trained(trainer.model());
  Publisher publisher(store_, options_);
  int refused = 0;
  for (const bool undoes : {false, true}) {
    for (int phases = 0; phases < 12; ++phases) {
      const Model before = trainer.model();
      trained.load(before);
      publisher.publish(trained.view(), 0);
      const Model first = trainer.step();
      Model second = undoes ? before : trainer.step();
      trained.load(first);
      Meddler meddler = {phases, second["layer.weight"], trained.target()[1].data};
      stand_in_before_each_phase(Meddler::run, &meddler);
      const std::string error = error_of([&] { publisher.publish(trained.view(), 1); });
      stand_in_before_each_phase(nullptr, nullptr);
      EXPECT_THAT(error, testing::ContainsRegex("^no error|^Conflict: the weights changed"));
      Worker worker(store_, before);
      worker.subscriber.sync();
      if (error == "no error") {
        EXPECT_THAT(worker.model, testing::AnyOf(first, second));
      } else {
        EXPECT_EQ(worker.model, before);
        ++refused;
      }
    }
  }
  EXPECT_GE(refused, 1);
}

TEST_P(GpuStreams, AWorkerTakesCellsThatRanksShared) {
  options_.codec = GetParam() ? Codec::kRelative : Codec::kAbsolute;
  Trainer trainer(1'500'000);
  const GpuModel served(trainer.model());
  Subscriber subscriber(store_, served.target());
  Cluster cluster(3, store_, options_);
  EXPECT_THAT(cluster.publish(trainer.model(), 0), kAllFine);
  subscriber.sync();
  EXPECT_THAT(cluster.publish(trainer.step(), 1), kAllFine);
  EXPECT_LT(traffic_of([&] { subscriber.fetch().value().commit(); }),
            6 * cluster.last.changed + 5000);
  EXPECT_EQ(served.read(), trainer.model());
}

TEST_P(GpuStreams, RanksKeepOnlyTheReplicasThatTheySend) {
  Trainer trainer(2'000'000);
  const GpuModel trained(trainer.model());
  const auto size = static_cast<int64_t>(trained.view()[1].data.size());
  const auto replicas = [&](unsigned /*rank*/) {
    std::vector<Shard> shards;
    for (const Tensor& tensor : trained.view())
      shards.push_back({tensor.info, 0, tensor.data, tensor.device});
    return shards;
  };
  const StandInCounters idle = counters_;
  Cluster cluster(4, store_, options_);
  EXPECT_THAT(cluster.publish(replicas, 0), kAllFine);
  EXPECT_NEAR(counters_.held + counters_.pinned - idle.held - idle.pinned, size, 1000);
  EXPECT_LE(counters_.to_host - idle.to_host, size + 10'000);
  trained.load(trainer.step());
  EXPECT_THAT(cluster.publish(replicas, 1), kAllFine);
  expect_stream_holds(trainer.model());
}

TEST_P(GpuStreams, AFailedAllocationFailsEveryRankAndPublishesNothing) {
  Trainer trainer;
  const GpuModel trained(trainer.model(), 0, {0, 1});
  std::optional<Cluster> cluster;
  const auto publish = [&] {
    return cluster->publish(
        [&](unsigned rank) { return shards_on(trained, *cluster, trainer.model(), rank); }, 0);
  };
  cluster.emplace(3, store_, options_);
  EXPECT_THAT(publish(), kAllFine);
  for (const bool restarts : {false, true}) {
    Model before;
    std::vector<std::string> errors;
    const int failures = fail_each_allocation(
        [&] {
          before = trainer.model();
          trained.load(trainer.step());
          if (restarts) cluster.emplace(3, store_, options_);
        },
        [&] { errors = publish(); },
        [&](bool has_failed) {
          EXPECT_THAT(errors, testing::Each(testing::ContainsRegex(
                                  has_failed ? "^IoError.*out of memory" : "^no error")));
          EXPECT_EQ(trained.read(), trainer.model());
          expect_stream_holds(has_failed ? before : trainer.model());
          EXPECT_THAT(publish(), kAllFine);
          expect_stream_holds(trainer.model());
        });
    EXPECT_GE(failures, restarts ? 8 : 3);
  }
}

TEST_P(GpuStreams, ABroadcastReachesAllRanksOrNone) {
  constexpr unsigned kRanks = 3;
  Trainer trainer;
  ThreadRanks ranks(kRanks);
  std::vector<GpuModel> models;
  std::vector<Broadcaster> ends;
  for (unsigned rank = 0; rank < kRanks; ++rank) {
    models.emplace_back(scrambled(trainer.model(), rank), 0, std::vector<int>{rank == 1 ? 1 : 0});
    const auto transfer = [own = ranks.ranks_of(rank)](MutableByteView bytes, const auto&) {
      const Bytes sent = own.all_gather(bytes).front();
      std::copy_n(sent.begin(), bytes.size(), bytes.begin());
    };
    ends.emplace_back(std::make_shared<Group>(ranks.ranks_of(rank)), 0, transfer, GetParam());
  }
  const auto broadcast = [&] {
    return ranks.on_each([&](unsigned rank) {
      rank == 0 ? ends[0].send(models[0].view()) : ends[rank].receive(models[rank].target());
    });
  };
  models[0].load(trainer.model());
  EXPECT_THAT(broadcast(), kAllFine);
  Model before;
  std::vector<std::string> errors;
  const int failures = fail_each_allocation(
      [&] {
        before = trainer.model();
        models[0].load(trainer.step());
      },
      [&] { errors = broadcast(); },
      [&](bool has_failed) {
        EXPECT_THAT(errors, testing::Each(testing::ContainsRegex(
                                has_failed ? "^IoError.*out of memory" : "^no error")));
        for (unsigned rank = 1; rank < kRanks; ++rank)
          EXPECT_EQ(models[rank].read(), has_failed ? before : trainer.model());
        EXPECT_THAT(broadcast(), kAllFine);
        for (const GpuModel& model : models) EXPECT_EQ(model.read(), trainer.model());
      });
  EXPECT_GE(failures, 3);
}

}  // namespace
}  // namespace weightpulse::test
