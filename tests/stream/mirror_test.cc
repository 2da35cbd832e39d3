#include "base/clock.h"
#include "base/task.h"
#include "base/text.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// The stream is signed and encrypted, and the copy gets no keys.
class Mirrors : public testing::Test {
 protected:
  Mirrors() {
    keygen(folder / "run");
    publisher.emplace(source, PublisherOptions{.stream = keys});
    go_on(3);
    tag(source, "best", {.stream = keys});
  }

  void go_on(int steps) {
    std::ranges::move(train(*publisher, trainer, steps, static_cast<int>(models.size())),
                      std::back_inserter(models));
  }
  /// Moves, deletes, merges and prunes, but leaves a version that the target has.
  void change_everything() {
    go_on(1);
    merge(source, {.spans = {2}, .anchor = true, .stream = keys});
    go_on(2);
    tag(source, "best", {.force = true, .stream = keys});
    prune(source, {1, 1, Seconds(0)}, keys);
  }
  void expect_same(const std::shared_ptr<Store>& copy) {
    ASSERT_EQ(keys_of(*copy), keys_of(*source));
    for (const std::string& key : keys_of(*source))
      EXPECT_EQ(read_key(*copy, key), read_key(*source, key)) << key;
  }
  void expect_valid(const std::shared_ptr<Store>& copy) {
    if (!copy->get("head", {})) return;
    const StreamInfo info = verify(copy, keys);
    Worker worker(copy, models[0], {.stream = keys});
    const int64_t step = worker.subscriber.sync().version.step;
    EXPECT_EQ(worker.model, models.at(step));
    for (const auto& [name, version] : info.tags) {
      worker.subscriber.sync(Seconds(0), {.tag = name});
      EXPECT_EQ(worker.model, models.at(version.step));
    }
  }

  const TemporaryFolder folder;
  const StreamOptions keys = {.sign_key = folder / "run.key", .secret = folder / "run.secret"};
  Trainer trainer{2000};
  std::vector<Model> models;
  std::shared_ptr<Store> source = memory_store();
  const std::shared_ptr<Store> target = memory_store();
  std::optional<Publisher> publisher;
};

TEST_F(Mirrors, TheTargetIsValidAfterAKillAtAnyCall) {
  for (int round = 0; round < 2; ++round) {
    for (int allowed = 0, left = -1; left < 0 && !HasFailure(); ++allowed) {
      SCOPED_TRACE(concat("round ", round, ", call ", allowed));
      const auto own = copy_of(*target);
      own->put("mirrored", BlobView(read_key(*target, "mirrored")));
      const auto killed = std::make_shared<WatchedStore>(own);
      left = allowed;
      killed->before = [&](std::string_view /*call*/, const std::string& /*key*/) {
        if (left-- == 0) throw StoreError("killed");
      };
      error_of([&] { copy(source, killed); });
      expect_valid(own);
      EXPECT_EQ(copy(source, own).sequence, models.size());
      EXPECT_THAT(keys_of(*own), testing::IsSupersetOf(keys_of(*source)));
      expect_valid(own);
    }
    EXPECT_EQ(copy(source, target).sequence, models.size());
    EXPECT_EQ(copy(source, target).bytes, 0);
    change_everything();
  }
}

TEST_F(Mirrors, TheSourceMayChangeAtAnyCall) {
  for (int allowed = 0, left = -1; left < 0 && !HasFailure(); ++allowed) {
    const auto own = memory_store();
    const auto changing = std::make_shared<WatchedStore>(source);
    left = allowed;
    changing->before = [&](std::string_view /*call*/, const std::string& /*key*/) {
      if (left-- == 0) change_everything();
    };
    copy(changing, own);
    expect_valid(own);
    if (allowed > 60) break;
  }
}

TEST_F(Mirrors, AWorkerSwitchesBetweenTheTwo) {
  const auto either = std::make_shared<WatchedStore>(source);
  Worker worker(either, models[0], {.stream = keys});
  worker.subscriber.sync();
  Task follower([&] { copy_forever(source, target, {}, {}); });
  for (const auto& store : {target, source, target}) {
    either->redirect(store);
    go_on(1);
    EXPECT_EQ(worker.subscriber.sync(Seconds(30), {.sequence = models.size()}).patches, 1);
    EXPECT_EQ(worker.model, models.back());
  }
}

TEST_F(Mirrors, DamageIsNotCopied) {
  for (const std::string& key : keys_of(*source)) {
    if (key == "head" || key == "tag-list") continue;
    const auto damaged = copy_of(*source);
    Bytes bytes = read_key(*source, key);
    bytes[bytes.size() / 2] ^= 1;
    damaged->put(key, BlobView(bytes));
    const auto own = memory_store();
    EXPECT_ERROR(copy(damaged, own), "CorruptData.*" + key);
    EXPECT_FALSE(own->get(key, {}));
    if (key.starts_with("objects")) {
      EXPECT_TRUE(own->get("head", {})) << "the rest is copied";
    }
  }
}

TEST_F(Mirrors, ATargetWithALifeOfItsOwnIsLeftAlone) {
  const std::vector<std::function<void(const std::shared_ptr<Store>&)>> changes = {
      [&](const auto& own) { Publisher(own, {.stream = keys}).publish(models[0].view(), 9); },
      [&](const auto& own) { tag(own, "mine", {.stream = keys}); },
      [&](const auto& own) { merge(own, {.anchor = true, .stream = keys}); },
      [&](const auto& own) {
        for (const std::string& key : keys_of(*own)) own->remove(key);
        Publisher(own, {.stream = keys}).publish(models[0].view(), 0);
      }};
  std::vector<std::shared_ptr<Store>> targets;
  for (const auto& change : changes) {
    copy(source, targets.emplace_back(memory_store()));
    change(targets.back());
  }
  targets.emplace_back(memory_store())->put("tags/notes.txt", BlobView(Bytes(1)));
  // In the end the source has pruned every record that could be compared.
  for (int round = 0; round < 12; ++round) {
    change_everything();
    for (const auto& own : targets) {
      const std::vector<std::string> before = keys_of(*own);
      EXPECT_ERROR(copy(source, own), "Conflict.*copy to an empty store");
      EXPECT_EQ(keys_of(*own), before);
    }
  }
}

TEST_F(Mirrors, WhatTheSourceHasLostStaysInTheTarget) {
  const auto clear = memory_store();
  Publisher other(clear);
  train(other, trainer, 3);
  tag(clear, "best");
  for (const auto& lossy : {source, clear}) {
    const auto own = memory_store();
    copy(lossy, own);
    const std::vector<std::string> before = keys_of(*own);
    for (const std::string& key : before) {
      if (key.find("/000000000001") != std::string::npos || key.starts_with("objects/8"))
        lossy->remove(key);
    }
    copy(lossy, own);
    EXPECT_NO_THROW(verify(own, lossy == source ? keys : StreamOptions()));
  }
}

TEST_F(Mirrors, ATargetCatchesUpOverVersionsThatWerePruned) {
  copy(source, target);
  for (int round = 0; round < 3; ++round) change_everything();
  copy(source, target);
  expect_same(target);
}

}  // namespace
}  // namespace weightpulse::test
