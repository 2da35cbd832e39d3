#include "stream/format/key_names.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// Gives the records of `lost` for as long as they are not asked for afresh, or with `is_deaf` for
/// ever, as some CDNs do.
class StaleCache final : public Store {
 public:
  StaleCache(std::shared_ptr<Store> origin, std::shared_ptr<Store> lost, bool is_deaf)
      : origin_(std::move(origin)), lost_(std::move(lost)), is_deaf_(is_deaf) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    const bool is_kept = key.starts_with("objects/") || key.starts_with("versions/");
    std::optional<Bytes> kept = lost_->get(key, options);
    return is_kept && kept && (options.immutable || is_deaf_) ? kept : origin_->get(key, options);
  }
  void put(const std::string& key, const Blob& bytes) override { origin_->put(key, bytes); }
  bool create(const std::string& key, const Blob& bytes) override {
    return origin_->create(key, bytes);
  }
  void remove(const std::string& key) override { origin_->remove(key); }
  std::vector<std::string> list(const std::string& folder) override {
    return origin_->list(folder);
  }
  std::string name() const override { return "the cache"; }
  bool is_local() const override { return true; }

 private:
  std::shared_ptr<Store> origin_;
  std::shared_ptr<Store> lost_;
  bool is_deaf_;
};

/// Versions 1 to 3 were backed up, 4 to 8 are lost, and a trainer has made 4 to 10 again.
class RolledBack : public testing::Test {
 protected:
  RolledBack() {
    Trainer trainer(200'000);
    Publisher first(lost);
    models = train(first, trainer, 3);
    store = copy_of(*lost);
    Trainer same = trainer;
    train(first, trainer, 5, 50);
    same.step();
    same.step();
    Publisher second(store);
    std::ranges::move(train(second, same, 7, 3), std::back_inserter(models));
  }

  /// "right", "wrong", or the error, for a new worker that asks for a version.
  std::string outcome(const std::shared_ptr<Store>& from, uint64_t sequence) {
    Worker worker(from, models[0]);
    std::string error = error_of(
        [&] { worker.subscriber.fetch_current(Seconds(0), {.sequence = sequence}).commit(); });
    if (error != "no error") return error;
    return worker.model == models[sequence - 1] ? "right" : "wrong";
  }

  std::shared_ptr<Store> lost = memory_store();
  std::shared_ptr<Store> store;
  std::vector<Model> models;
};

TEST_F(RolledBack, EveryVersionIsReachedThroughACacheOfLostRecords) {
  const auto cache = std::make_shared<StaleCache>(store, lost, false);
  for (const bool is_merged : {false, true}) {
    if (is_merged) merge(store, {.spans = {3}});
    for (uint64_t sequence = 1; sequence <= 10; ++sequence)
      EXPECT_EQ(outcome(cache, sequence), "right") << sequence;
  }
  EXPECT_ERROR(Worker(cache, models[0]).subscriber.sync(Seconds(0), {.step = 51}),
               "no version at step 51");
}

TEST_F(RolledBack, AGapInTheChainLetsNoLostRecordThrough) {
  store->remove(key_names::numbered("versions", 9));
  const auto cache = std::make_shared<StaleCache>(store, lost, false);
  for (uint64_t sequence = 1; sequence <= 8; ++sequence)
    EXPECT_EQ(outcome(cache, sequence), "right") << sequence;
}

TEST_F(RolledBack, ACacheThatNeverAsksAgainGivesErrors) {
  const auto cache = std::make_shared<StaleCache>(store, lost, true);
  for (uint64_t sequence = 4; sequence <= 8; ++sequence)
    EXPECT_THAT(outcome(cache, sequence), testing::ContainsRegex("TrustError.*successor"));
}

TEST_F(RolledBack, MaintenanceThatBeganBeforeChangesNothing) {
  merge(lost, {.anchor = true});
  const std::vector<std::string> keys = keys_of(*store);
  const auto restored = std::make_shared<WatchedStore>(lost);
  int catalog_reads = 0;
  restored->after = [&](std::string_view call, const std::string& key) {
    // The prune has made its plan, and is about to commit it.
    if (call == "get" && key == "catalogs/000000000001" && ++catalog_reads == 2)
      restored->redirect(store);
  };
  EXPECT_ERROR(prune(restored, {1, 1, Seconds(0)}), "NotFound.*rolled back");
  EXPECT_EQ(keys_of(*store), keys);
}

TEST_F(RolledBack, PruneDoesNotCountOnTheAnchorOfALostVersion) {
  merge(lost, {.anchor = true});
  for (const std::string& key : keys_of(*lost)) {
    if (key.starts_with("catalog") || key.starts_with("objects/"))
      store->put(key, BlobView(read_key(*lost, key)));
  }
  prune(store, {1, 1, Seconds(0)});
  EXPECT_EQ(outcome(store, 10), "right");
}

}  // namespace
}  // namespace weightpulse::test
