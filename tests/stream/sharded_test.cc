#include <barrier>
#include <thread>

#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// Ranks as threads, each with its own view of one store.
class Cluster {
 public:
  Cluster(unsigned size, const std::shared_ptr<Store>& store, const PublisherOptions& options = {})
      : barrier_(size), slots_(size), publishers_(size) {
    for (unsigned rank = 0; rank < size; ++rank)
      stores.push_back(std::make_shared<WatchedStore>(store));
    EXPECT_THAT(
        on_each([&](unsigned rank) {
          const Ranks ranks = {rank, [this, rank](ByteView own) { return gather(rank, own); }};
          publishers_[rank] = std::make_unique<ShardedPublisher>(stores[rank], ranks, options);
        }),
        testing::Each("no error"));
  }

  /// Splits each tensor unevenly, and leaves the last rank of three or more with none of "frozen".
  std::vector<Shard> shards(const Model& model, unsigned rank) const {
    std::vector<Shard> own;
    for (const Tensor& tensor : model.view()) {
      const uint64_t parts =
          tensor.info.name == "frozen" ? std::min<size_t>(2, slots_.size()) : slots_.size();
      const uint64_t size = (tensor.data.size() / 8 / parts + 3) * 8;
      const uint64_t start = std::min<uint64_t>(rank * size, tensor.data.size());
      own.push_back({tensor.info, start,
                     tensor.data.subspan(start, std::min(size, tensor.data.size() - start))});
    }
    return own;
  }

  /// Each rank's error.
  std::vector<std::string> publish(const std::function<std::vector<Shard>(unsigned)>& shards_of,
                                   int64_t step) {
    return on_each([&](unsigned rank) {
      const Published published = publishers_[rank]->publish(shards_of(rank), step);
      if (rank == 0) last = published;
    });
  }
  std::vector<std::string> publish(const Model& model, int64_t step) {
    return publish([&](unsigned rank) { return shards(model, rank); }, step);
  }
  std::vector<std::string> flush() {
    return on_each([&](unsigned rank) { publishers_[rank]->flush(); });
  }

  std::vector<std::shared_ptr<WatchedStore>> stores;
  Published last;

 private:
  std::vector<Bytes> gather(unsigned rank, ByteView own) {
    slots_[rank].assign(own.begin(), own.end());
    barrier_.arrive_and_wait();
    std::vector<Bytes> all = slots_;
    barrier_.arrive_and_wait();
    return all;
  }

  std::vector<std::string> on_each(const std::function<void(unsigned)>& body) {
    std::vector<std::string> errors(slots_.size());
    std::vector<std::thread> threads;
    threads.reserve(errors.size());
    for (unsigned rank = 0; rank < errors.size(); ++rank)
      threads.emplace_back([&, rank] { errors[rank] = error_of([&] { body(rank); }); });
    for (std::thread& thread : threads) thread.join();
    return errors;
  }

  std::barrier<> barrier_;
  std::vector<Bytes> slots_;
  std::vector<std::unique_ptr<ShardedPublisher>> publishers_;
};

const auto kAllFine = testing::Each("no error");  // NOLINT(bugprone-throwing-static-initialization)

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

TEST(Shards, OfReplicasTheLowestRankAloneSends) {
  Trainer trainer;
  const auto store = memory_store();
  Cluster cluster(3, store);
  const Model other = scrambled(trainer.model(), 1);
  const auto everything = [&](unsigned rank) {
    std::vector<Shard> own;
    for (const Tensor& tensor : (rank == 0 ? trainer.model() : other).view())
      own.push_back({tensor.info, 0, tensor.data});
    return own;
  };
  ASSERT_THAT(cluster.publish(everything, 0), kAllFine);
  EXPECT_LT(cluster.last.bytes, anchor(trainer.model().view()).blob().size() + 100);
  EXPECT_EQ(verify(store).versions.back().digest, digest(trainer.model().view()));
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
  expect_refused([](Shard& shard) { shard.data = {}; }, "no rank holds tensor");
  expect_refused([](Shard& shard) { shard.offset -= 8; }, "overlap");
  expect_refused([](Shard& shard) { shard.offset += 8; }, "are no shard of");
  expect_refused([](Shard& shard) { shard.info.shape.push_back(1); }, "SchemaMismatch");
  EXPECT_ERROR(inspect(store), "NotFound");
  EXPECT_THAT(cluster.publish(model, 0), kAllFine);
}

}  // namespace
}  // namespace weightpulse::test
