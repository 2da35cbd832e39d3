#include "base/clock.h"
#include "base/task.h"
#include "base/text.h"
#include "store/stores.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

class Tags : public testing::Test {
 protected:
  static constexpr Retention kAtOnce = {.grace = Seconds(0)};

  Tags() {
    Publisher publisher(start);
    models = train(publisher, trainer, 3);
    tag(start, "best", {.version = {.step = 0}});
  }

  /// Runs `first` on a copy of the stream once for each call that it makes to the store, and each
  /// time runs `second` just before that call. Then it gives the copy to `check`.
  using Action = std::function<void(const std::shared_ptr<Store>&)>;
  void at_every_call(const Action& first, const Action& second, const Action& check) {
    for (int allowed = 0, left = -1; left < 0 && !HasFailure(); ++allowed) {
      SCOPED_TRACE(concat("before call ", allowed));
      const auto copy = copy_of(*start);
      const auto watched = std::make_shared<WatchedStore>(copy);
      left = allowed;
      watched->before = [&](std::string_view /*call*/, const std::string& /*key*/) {
        if (left-- == 0) second(copy);
      };
      first(watched);
      check(copy);
    }
  }

  static Action move_to(int64_t step) {
    return [step](const auto& store) {
      tag(store, "best", {.version = {.step = step}, .force = true});
    };
  }
  static void prune_at_once(const std::shared_ptr<Store>& store) { prune(store, kAtOnce); }

  static std::vector<std::string> kept_for_tags(Store& store) {
    std::vector<std::string> keys = store.list("objects");
    std::erase_if(keys, [](const std::string& key) { return !key.starts_with("objects/8"); });
    return keys;
  }

  /// The tag must give one of `steps` from its own objects, and be all that a prune leaves.
  void expect_only(const std::shared_ptr<Store>& store, const std::vector<int64_t>& steps) {
    Publisher(store).publish(scrambled(models[0], 5).view(), 9, {.anchor = true});
    prune(store, {1, 1, Seconds(0)});
    EXPECT_EQ(verify(store).tags.size(), 1);
    Worker worker(store, models[0]);
    const StreamUpdate update = worker.subscriber.fetch_current(Seconds(0), {.tag = "best"});
    update.commit();
    ASSERT_THAT(steps, testing::Contains(update.info().version.step));
    EXPECT_EQ(worker.model, models[update.info().version.step]);
    EXPECT_LE(kept_for_tags(*store).size(), 4) << "an anchor, two moves and a list of tensors";
    untag(store, "best");
    EXPECT_THAT(kept_for_tags(*store), testing::IsEmpty());
  }

  Trainer trainer{2000};
  std::shared_ptr<Store> start = memory_store();
  std::vector<Model> models;
};

TEST_F(Tags, AMoveMayBeKilledAtAnyCall) {
  at_every_call([](const auto& store) { error_of([&] { move_to(1)(store); }); },
                [](const auto& /*store*/) { throw StoreError("killed"); },
                [&](const auto& store) { expect_only(store, {0, 1}); });
}

TEST_F(Tags, ADeletionMayBeKilledAtAnyCall) {
  at_every_call([](const auto& store) { error_of([&] { untag(store, "best"); }); },
                [](const auto& /*store*/) { throw StoreError("killed"); },
                [&](const auto& store) {
                  prune_at_once(store);
                  if (store->get("tags/best", {})) return expect_only(store, {0});
                  EXPECT_THAT(kept_for_tags(*store), testing::IsEmpty());
                });
}

TEST_F(Tags, OfTwoMovesOneStands) {
  at_every_call(move_to(1), move_to(2), [&](const auto& store) { expect_only(store, {1, 2}); });
}

TEST_F(Tags, OfTwoNewTagsOneIsRefused) {
  untag(start, "best");
  std::vector<int64_t> winners;
  const auto make = [&](int64_t step) -> Action {
    return [&, step](const auto& store) {
      const std::string error = error_of([&] { tag(store, "best", {.version = {.step = step}}); });
      if (error == "no error") return winners.push_back(step);
      EXPECT_THAT(error, testing::HasSubstr("already names"));
    };
  };
  at_every_call(make(1), make(2), [&](const auto& store) {
    EXPECT_EQ(winners.size(), 1);
    expect_only(store, std::exchange(winners, {}));
  });
}

TEST_F(Tags, APruneWithNoGraceMayComeAtAnyCallOfAMove) {
  at_every_call(move_to(1), prune_at_once, [&](const auto& store) { expect_only(store, {1}); });
}

TEST_F(Tags, APruneMayWaitAtAnyCallWhileATagIsWritten) {
  for (int stop = 0, calls = 1; stop < calls && !HasFailure(); ++stop) {
    SCOPED_TRACE(concat("the prune waits before call ", stop));
    const auto copy = copy_of(*start);
    const auto tagging = std::make_shared<WatchedStore>(copy);
    const auto pruning = std::make_shared<WatchedStore>(copy);
    std::atomic<bool> is_waiting = false;
    std::atomic<bool> may_go_on = false;
    calls = 0;
    pruning->before = [&](std::string_view /*call*/, const std::string& /*key*/) {
      if (calls++ != stop) return;
      is_waiting = true;
      while (!may_go_on) pause_for(Seconds(0.001));
    };
    std::optional<Task> task;
    tagging->before = [&](std::string_view call, const std::string& key) {
      if (call != "put" || !key.starts_with("objects/") || task) return;
      task.emplace([&] { prune_at_once(pruning); });
      while (!is_waiting && !task->wait(Seconds(0.001))) continue;
    };
    move_to(1)(tagging);
    may_go_on = true;
    if (task) task->await();
    expect_only(copy, {1});
  }
}

TEST_F(Tags, WhatAKilledCallLeftOutlastsTheGracePeriod) {
  SimulatedClock clock;
  const size_t kept = kept_for_tags(*start).size();
  const auto killed = std::make_shared<WatchedStore>(start);
  killed->after = [](std::string_view call, const std::string& /*key*/) {
    if (call == "put") throw StoreError("killed");
  };
  EXPECT_ERROR(move_to(1)(killed), "killed");
  EXPECT_THAT(prune(start, kAtOnce, {}, true).removed, testing::SizeIs(1));
  for (const double wait : {0, 599}) {
    clock.now += wait;
    EXPECT_THAT(prune(start).removed, testing::IsEmpty());
  }
  clock.now += 1;
  EXPECT_THAT(prune(start).removed, testing::SizeIs(1));
  EXPECT_EQ(kept_for_tags(*start).size(), kept);
}

TEST_F(Tags, TheTableAndTheCopiesStandInForEachOther) {
  for (const std::string folder : {"tags", "moves"}) {
    for (const bool is_lost : {false, true}) {
      const auto copy = copy_of(*start);
      for (const std::string& key : copy->list(folder))
        is_lost ? copy->remove(key) : copy->put(key, BlobView(Bytes(100)));
      prune_at_once(copy);
      expect_only(copy, {0});
    }
  }
}

TEST_F(Tags, NothingIsDeletedWhileTheTableIsForbidden) {
  const auto forbidding = std::make_shared<WatchedStore>(start);
  forbidding->before = [](std::string_view call, const std::string& key) {
    if (call == "get" && key.starts_with("moves/")) throw Forbidden("403");
  };
  EXPECT_ERROR(prune_at_once(forbidding), "StoreError");
  expect_only(start, {0});
}

TEST_F(Tags, WhatATagSharesMayBeDeletedAtAnyCall) {
  at_every_call([](const auto& store) { tag(store, "other", {.version = {.step = 1}}); },
                [](const auto& store) { untag(store, "best"); },
                [&](const auto& store) {
                  error_of([&] { untag(store, "best"); });
                  tag(store, "best", {.version = {.tag = "other"}});
                  untag(store, "other");
                  expect_only(store, {1});
                });
}

TEST_F(Tags, TaggingAgainMendsEachLostOrDamagedObject) {
  for (const std::string& key : kept_for_tags(*start)) {
    for (const bool is_lost : {false, true}) {
      const auto copy = copy_of(*start);
      Bytes damaged = read_key(*copy, key);
      damaged[damaged.size() / 2] ^= 1;
      copy->put(key, BlobView(damaged));
      if (is_lost) copy->remove(key);
      EXPECT_ERROR(tag(copy, "best", {.version = {.step = 1}}), "Conflict.*already names");
      tag(copy, "best", {.version = {.step = 0}});
      expect_only(copy, {0});
    }
  }
}

TEST_F(Tags, DeletingATagMakesRoomInAFullStore) {
  const auto full = std::make_shared<WatchedStore>(start);
  full->before = [&](std::string_view call, const std::string& /*key*/) {
    if ((call == "put" || call == "create") && !kept_for_tags(*start).empty())
      throw IoError("No space left on device");
  };
  untag(full, "best");
  EXPECT_THAT(kept_for_tags(*start), testing::IsEmpty());
}

}  // namespace
}  // namespace weightpulse::test
