#include "base/text.h"
#include "stream/maintain/retention.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

Digest digest_at(uint64_t sequence) { return {{static_cast<uint8_t>(sequence)}}; }

StoredLink link(uint64_t from, uint64_t to, uint64_t megabytes) {
  return {from,
          to,
          from != 0 ? std::optional(digest_at(from)) : std::nullopt,
          digest_at(to),
          {std::to_string(from) + ">" + std::to_string(to), megabytes << 20}};
}

/// Versions 1 to 20 with patches of 10, anchors of 100 at 1 and 12, and 1->9 merged into 30.
History sample_history() {
  History history = {{"stream", 1, {link(0, 12, 100), link(1, 9, 30)}}};
  for (uint64_t sequence = 1; sequence <= 20; ++sequence) {
    history.records[sequence] =
        Record{.link = link(sequence - 1, sequence, sequence == 1 ? 100 : 10)};
  }
  return history;
}

std::string route(const History& history, std::optional<uint64_t> held, uint64_t wanted) {
  const Route found = plan_sync(history, held ? std::optional(digest_at(*held)) : std::nullopt,
                                {wanted, digest_at(wanted)});
  if (found.status == Route::kNeedsRecord) return "needs " + std::to_string(found.needed);
  std::string text = found.status == Route::kFound ? "" : "impossible";
  for (const StoredLink& step : found.links) text += step.object.key + " ";
  return text;
}

TEST(Plan, TakesTheCheapestRoute) {
  History history = sample_history();
  EXPECT_EQ(route(history, 13, 13), "");
  EXPECT_EQ(route(history, 11, 13), "11>12 12>13 ");
  EXPECT_EQ(route(history, 1, 10), "1>9 9>10 ");
  EXPECT_EQ(route(history, {}, 13), "0>12 12>13 ");
  EXPECT_EQ(route(history, 13, 9), "0>1 1>9 ");
  history.unusable = {"0>12"};
  EXPECT_EQ(route(history, {}, 12), "0>1 1>9 9>10 10>11 11>12 ");
  history.unusable.insert("9>10");
  EXPECT_EQ(route(history, {}, 12), "impossible");
  history.records.erase(15);
  EXPECT_EQ(route(history, 15, 16), "15>16 ");
  EXPECT_EQ(route(history, 14, 16), "needs 15");
}

TEST(Plan, KeepsAnchorsVersionsAndTheGracePeriod) {
  History history = sample_history();
  EXPECT_EQ(plan_oldest(history, {1, 2}, 20), 1);
  EXPECT_EQ(plan_oldest(history, {9, 1}, 20), 12);
  EXPECT_EQ(plan_oldest(history, {10, 1}, 20), 1);
  const RetentionPolicy retention = {1, 1, Seconds(60)};
  EXPECT_TRUE(withdraw(history.catalog, 12, retention, 1000));
  EXPECT_EQ(route(history, 1, 13), "0>12 12>13 ");
  EXPECT_EQ(plan_floor(history.catalog, retention, 1059), 1);
  EXPECT_EQ(plan_floor(history.catalog, retention, 1060), 12);
}

TEST(Plan, EachFieldOfARetentionThatIsNotGivenKeepsToTheStream) {
  const auto resolved = [](const Retention& given) {
    const RetentionPolicy policy = resolve_retention(given, {5, 7, Seconds(9)});
    return concat(policy.versions, " ", policy.anchors, " ", policy.grace.count());
  };
  EXPECT_EQ(resolved({}), "5 7 9");
  EXPECT_EQ(resolved({.versions = 100}), "100 7 9");
  EXPECT_EQ(resolved({.anchors = 2}), "5 2 9");
  EXPECT_EQ(resolved({.grace = Seconds(600)}), "5 7 600");
}

class Maintenance : public testing::Test {
 protected:
  std::shared_ptr<Store> store = memory_store();
  std::shared_ptr<WatchedStore> link = std::make_shared<WatchedStore>(store);
  static constexpr Retention kTight = {1, 2, Seconds(0)};

  /// Publishes three runs of four versions, each ending in an anchor from `merge`.
  std::vector<Model> publish_with_anchors(Publisher& publisher, Trainer& trainer, int first = 0) {
    std::vector<Model> models;
    for (int run = 0; run < 3; ++run) {
      std::ranges::move(train(publisher, trainer, 4, first + 4 * run), std::back_inserter(models));
      merge(store, {.spans = {3}, .anchor = true});
    }
    return models;
  }

  struct Traffic {
    double uplink_saving;
    double worst_join;
    double most_stored;
  };

  Traffic run_500_steps(bool with_merge) {
    Trainer trainer(1'000'000);
    Publisher publisher(link, {.retention = Retention{.grace = Seconds(0)}});
    const auto dense =
        static_cast<double>(publisher.publish(trainer.model().view(), 0).dense_bytes);
    link->written_bytes = 0;
    Traffic traffic = {};
    for (int step = 1; step <= 500; ++step) {
      publisher.publish(trainer.step().view(), step);
      if (with_merge && step % 8 == 0) merge(store);
      if (step % 39 != 0) continue;
      const auto joining = std::make_shared<WatchedStore>(store);
      Worker worker(joining, trainer.model());
      worker.subscriber.sync();
      EXPECT_EQ(worker.model, trainer.model());
      traffic.worst_join =
          std::max(traffic.worst_join, static_cast<double>(joining->read_bytes) / dense);
      double stored = 0;
      for (const std::string& key : keys_of(*store))
        stored += static_cast<double>(read_key(*store, key).size());
      traffic.most_stored = std::max(traffic.most_stored, stored / dense);
    }
    traffic.uplink_saving = 500 * dense / static_cast<double>(link->written_bytes);
    return traffic;
  }
};

TEST_F(Maintenance, AnchorsAreScheduledByCost) {
  const Traffic traffic = run_500_steps(false);
  EXPECT_GE(traffic.uplink_saving, 100);
  EXPECT_LT(traffic.worst_join, 1.5);
  EXPECT_LT(traffic.most_stored, 3.2);
  EXPECT_GT(inspect(store).versions.front().sequence, 1);
}

TEST_F(Maintenance, MergeTakesAnchorsOffTheTrainer) {
  const Traffic traffic = run_500_steps(true);
  EXPECT_GE(traffic.uplink_saving, 180) << "records weigh on a model this small";
  EXPECT_LT(traffic.worst_join, 1.0);
}

TEST_F(Maintenance, MergedPatchesShortenCatchUp) {
  Trainer trainer(200'000);
  Publisher publisher(store);
  const std::vector<Model> models = train(publisher, trainer, 18);
  EXPECT_EQ(merge(store).size(), 2);
  EXPECT_EQ(merge(store).size(), 0);
  Worker worker(store, trainer.model());
  worker.hold(models[0]);
  EXPECT_EQ(worker.subscriber.sync().patches, 3);
  EXPECT_EQ(worker.model, trainer.model());
}

TEST_F(Maintenance, PruneMayBeKilledAtAnyCall) {
  Trainer trainer;
  Publisher publisher(store, {.retention = {}});
  const std::vector<Model> models = publish_with_anchors(publisher, trainer);
  const size_t keys = keys_of(*store).size();
  const Pruned planned = prune(store, kTight, {}, true);
  EXPECT_EQ(planned.oldest, 8);
  EXPECT_EQ(keys_of(*store).size(), keys);
  for (int allowed = 0, left = -1; left < 0; ++allowed) {
    const auto copy = copy_of(*store);
    const auto dying = std::make_shared<WatchedStore>(copy);
    left = allowed;
    dying->before = [&](std::string_view /*call*/, const std::string& /*key*/) {
      if (--left < 0) throw StoreError("killed");
    };
    error_of([&] { prune(dying, kTight); });
    for (const Version& version : verify(copy).versions) {
      Worker worker(copy, trainer.model());
      worker.subscriber.sync(Seconds(0), {.step = version.step});
      ASSERT_EQ(worker.model, models[version.step]);
    }
    prune(copy, kTight);
    ASSERT_EQ(keys_of(*copy).size(), keys + 1 - planned.removed.size());
  }
}

TEST_F(Maintenance, AWorkerReplansWhenItsRouteIsPruned) {
  Trainer trainer;
  Publisher publisher(store, {.retention = {}});
  train(publisher, trainer, 3);
  Worker worker(link, trainer.model());
  std::once_flag once;
  link->before = [&](std::string_view /*call*/, const std::string& key) {
    if (!key.starts_with("objects")) return;
    std::call_once(once, [&] {
      publish_with_anchors(publisher, trainer, 3);
      EXPECT_FALSE(prune(store, kTight).removed.empty());
    });
  };
  worker.subscriber.sync();
  EXPECT_EQ(worker.model, trainer.model());
}

TEST_F(Maintenance, AnIdlePublisherCannotWinAPrunedNumber) {
  Trainer trainer;
  Publisher idle(store);
  train(idle, trainer, 1);
  Publisher active(store);
  publish_with_anchors(active, trainer);
  prune(store, kTight);
  EXPECT_ERROR(train(idle, trainer, 1), "Conflict");
}

TEST(LongStream, NeverMakesAWorkerListNorAPruneOverreach) {
  const auto store = std::make_shared<WatchedStore>(memory_store());
  Trainer trainer(300);
  Publisher publisher(store, {.retention = std::nullopt});
  for (int step = 0; step < 1250; ++step) publisher.publish(trainer.step().view(), step);
  ASSERT_GT(keys_of(*store).size(), 2500);
  store->before = [](std::string_view call, const std::string& /*key*/) {
    if (call == "list") throw StoreError("the listing goes in a circle");
  };
  Worker worker(store, trainer.model());
  worker.subscriber.sync();
  EXPECT_EQ(worker.model, trainer.model());
  EXPECT_ERROR(prune(store, {1, 1, Seconds(0)}), "circle");
  store->before = store->after;
  EXPECT_GT(prune(store, {1, 1, Seconds(0)}).removed.size(), 2000);
  EXPECT_EQ(verify(store).versions.back().step, 1249);
}

}  // namespace
}  // namespace weightpulse::test
