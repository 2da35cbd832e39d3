// Tags that share an anchor, and tags that are followed as they move.
#include "base/clock.h"
#include "base/task.h"
#include "base/text.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

using testing::HasSubstr;

class Channels : public testing::Test {
 protected:
  Channels() {
    Publisher publisher(store);
    models = train(publisher, trainer, 40);
    const StreamInfo info = inspect(store);
    anchor = info.links.front().bytes;
    patch = info.links.back().bytes;
  }

  void move(int64_t step, const std::string& name = "live") {
    tag(store, name, {.version = {.step = step}, .force = true});
  }
  void prune_all() {
    Publisher(store).publish(scrambled(models[0], 5).view(), 99, {.anchor = true});
    prune(store, {1, 1, Seconds(0)});
  }
  uint64_t kept_for_tags() {
    uint64_t bytes = 0;
    for (const std::string& key : store->list("objects"))
      bytes += key.starts_with("objects/8") ? read_key(*store, key).size() : 0;
    return bytes;
  }
  static Synced follow(Worker& worker) {
    const std::optional<StreamUpdate> update = worker.subscriber.fetch(Seconds(30));
    if (update) update->commit();
    return update ? update->info() : Synced();
  }

  Trainer trainer{200'000};
  std::shared_ptr<Store> store = memory_store();
  std::vector<Model> models;
  uint64_t anchor = 0;
  uint64_t patch = 0;
};

TEST_F(Channels, TagsShareAnAnchorAndEachOutlivesTheOthers) {
  for (int step = 0; step < 20; step += 2) move(step, concat("at", step));
  EXPECT_LT(kept_for_tags(), anchor + 20 * patch);
  prune_all();
  for (int step = 0; step < 20; step += 2) {
    Worker worker(store, models[0]);
    worker.subscriber.sync(Seconds(0), {.tag = concat("at", step)});
    EXPECT_EQ(worker.model, models[step]);
    untag(store, concat("at", step));
  }
  EXPECT_EQ(kept_for_tags(), 0);
}

TEST_F(Channels, AFollowerPaysOnePatchEitherWay) {
  Worker worker(store, models[0], {.tag = "live"});
  EXPECT_FALSE(worker.subscriber.fetch());
  EXPECT_THAT(worker.warnings, HasSubstr("has no tag"));
  move(10);
  EXPECT_TRUE(follow(worker).from_anchor);
  for (const int step : {8, 10, 12, 11}) {
    EXPECT_FALSE(worker.subscriber.fetch());
    Task mover([&] { move(step); });
    const Synced synced = follow(worker);
    mover.await();
    EXPECT_EQ(worker.model, models[step]);
    EXPECT_FALSE(synced.from_anchor);
    EXPECT_LT(synced.bytes, 3 * patch);
  }
  for (const int step : {5, 4, 3}) move(step);
  prune_all();
  EXPECT_FALSE(follow(worker).from_anchor);
  EXPECT_EQ(worker.model, models[3]);
}

TEST_F(Channels, ATagThatMovesForEverKeepsABoundedRoute) {
  for (int step = 0; step < 40; ++step) move(step);
  EXPECT_LT(kept_for_tags(), 2 * anchor);
  prune_all();
  Worker worker(store, models[0], {.tag = "live"});
  EXPECT_LT(worker.subscriber.sync().patches, 32);
  EXPECT_EQ(worker.model, models.back());
}

TEST_F(Channels, ATagMayMoveToOtherTensorsAndBack) {
  Model other;
  other.add("w", DType::kBF16, {7});
  move(3);
  Publisher(store).publish(other.view(), 50, {.anchor = true});
  const TemporaryFolder folder;
  for (const int step : {50, 3}) {
    move(step);
    sync(store, folder / "model", {.version = {.tag = "live"}});
    EXPECT_EQ(digest(Checkpoint::open(folder / "model")),
              digest((step == 3 ? models[3] : other).view()));
  }
}

TEST_F(Channels, AnEarlierMoveFoolsNoFollower) {
  const TemporaryFolder folder;
  Worker worker(store, models[0], {.tag = "live"});
  move(5);
  const Bytes earlier = read_key(*store, "tags/live");
  untag(store, "live");
  move(3);
  follow(worker);
  sync(store, folder / "model", {.version = {.tag = "live"}});
  store->put("tags/live", BlobView(earlier));

  EXPECT_FALSE(worker.subscriber.fetch());
  EXPECT_THAT(worker.warnings, HasSubstr("was seen before"));
  EXPECT_ERROR(worker.subscriber.sync(), "TrustError.*move . of tag");
  EXPECT_ERROR(sync(store, folder / "model", {.version = {.tag = "live"}}), "TrustError");
  EXPECT_EQ(worker.model, models[3]);
  prune(store);
  EXPECT_EQ(worker.subscriber.sync().version.step, 3);
}

TEST(Epochs, RiseWhenATrainerGoesBack) {
  const auto store = memory_store();
  Trainer trainer;
  const auto epoch_after = [&](Publisher& publisher, const Model& model, int64_t step) {
    publisher.publish(model.view(), step);
    return publisher.flush().value_or(Version{.epoch = 99}).epoch;
  };
  Publisher first(store);
  EXPECT_EQ(epoch_after(first, trainer.step(), 5), 0);
  EXPECT_EQ(epoch_after(first, trainer.step(), 5), 0) << "one trainer may repeat a label";
  Publisher from_the_head(store);
  EXPECT_EQ(epoch_after(from_the_head, trainer.model(), 5), 0);
  Publisher one_step_back(store);
  EXPECT_EQ(epoch_after(one_step_back, trainer.step(), 5), 1);
  EXPECT_EQ(epoch_after(one_step_back, trainer.step(), 2), 2);
  EXPECT_EQ(epoch_after(one_step_back, trainer.step(), 9), 2);
  EXPECT_EQ(tag(store, "last").epoch, 2);
  EXPECT_EQ(
      Worker(store, trainer.model()).subscriber.sync(Seconds(0), {.tag = "last"}).version.epoch, 2);
}

}  // namespace
}  // namespace weightpulse::test
