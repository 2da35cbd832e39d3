#pragma once

#include "base/task.h"
#include "base/text.h"
#include "simulation/world.h"
#include "stream/log/commit_log.h"
#include "stream/maintain/prune.h"

namespace weightpulse::test {

/// Makes, moves and deletes tags, several at a time. A call that fails may have taken effect, even
/// much later. So a tag is owed only while the last write to it is that of a call that succeeded.
class Taggers {
 public:
  static constexpr std::array<const char*, 2> kNames = {"best", "final."};

  explicit Taggers(World& world) : world_(world) {}

  /// One call alone, or beside a rival call or a prune that has no grace period.
  void act() {
    const std::string name = kNames.at(world_.pick(kNames.size()));
    const uint64_t rivalry = world_.pick(3);
    if (rivalry == 0) return call(name, UnreliableStore::kPlain);
    Task rival([&] {
      if (rivalry == 1) return call(name, UnreliableStore::kJerky);
      for (int round = 0; round < 2; ++round) prune_at_once();
    });
    call(name, UnreliableStore::kJerky);
    rival.await();
  }

  /// For when nothing else runs or fails. Only the tags' own objects are then left of old versions.
  void check_after_prune(bool loses_objects) {
    world_.scheduler.now += 1000;
    prune(world_.store, {1, 1, Seconds(0)}, World::options());
    std::set<std::string> named;
    for (const char* name : kNames) {
      const std::optional<Record> stored = world_.record_at(key_of(name), "tag");
      for (const ObjectRef& object : stored ? stored->objects() : std::vector<ObjectRef>())
        named.insert(object.key);
      check_promise(name, stored, loses_objects);
    }
    ASSERT_THAT(keys_in_store(), testing::IsSubsetOf(named));
    for (const std::string& key : world_.store->list("tags"))
      untag(world_.store, key.substr(key.find('/') + 1), World::options());
    ASSERT_THAT(keys_in_store(), testing::IsEmpty());
  }

  static std::string key_of(const std::string& name) { return "tags/" + name; }

 private:
  void call(const std::string& name, UnreliableStore::Path path) {
    const auto store = view_of(world_, path);
    if (world_.pick(5) != 0) return make(store, name);
    if (world_.survive([&] { untag(store, name, World::options()); }) == World::kDone)
      world_.tags.promises[store->id()] = std::nullopt;
  }

  /// Only the part of a prune that can meet a tag.
  void prune_at_once() {
    world_.scheduler.stall();
    world_.survive([&] {
      const StreamContext context(view_of(world_, UnreliableStore::kJerky), World::options());
      prune_tags(context, read_head(context), Seconds(0), false);
    });
  }

  void make(const std::shared_ptr<UnreliableStore>& store, const std::string& name) {
    TagOptions options = {.force = world_.pick(2) == 0, .stream = World::options()};
    const auto& table = world_.tags.table;
    const std::optional<Record> before =
        table.contains(name) ? std::optional(table.at(name)) : std::nullopt;
    if (before && world_.pick(3) == 0) {
      options.version.step = before->version.step;
    } else if (world_.pick(2) == 0) {
      options.version.step = static_cast<int64_t>(world_.published.size() - 1 - world_.pick(3));
    }
    const std::vector<uint64_t>& writers = world_.tags.writers[key_of(name)];
    const auto earlier = static_cast<ptrdiff_t>(writers.size());
    int64_t step = 0;
    if (world_.survive([&] { step = tag(store, name, options).step; }) != World::kDone) return;
    EXPECT_EQ(step, options.version.step.value_or(step));
    world_.tags.promises[store->id()] = step;
    const auto is_own = [&](uint64_t writer) { return writer == store->id(); };
    if (!std::all_of(writers.begin() + earlier, writers.end(), is_own)) return;
    // A call that found the tag in place answers for it, whoever wrote it.
    world_.tags.promises[writers.back()] = step;
    if (before && !options.force) {
      EXPECT_EQ(before->version.step, step);
    }
  }

  void check_promise(const std::string& name, const std::optional<Record>& stored,
                     bool loses_objects) {
    const std::vector<uint64_t>& writers = world_.tags.writers[key_of(name)];
    const auto promise = world_.tags.promises.find(writers.empty() ? 0 : writers.back());
    const bool is_owed = promise != world_.tags.promises.end();
    if (is_owed) {
      ASSERT_EQ(stored ? std::optional(stored->version.step) : std::nullopt, promise->second);
    }
    if (!stored) return;
    try {
      Worker worker(world_.store, world_.weights, {{}, World::options()});
      worker.subscriber.fetch_current(Seconds(0), {.tag = name}).commit();
      ASSERT_EQ(worker.model, world_.published.at(stored->version.step));
    } catch (const NotFound& error) {
      ASSERT_TRUE(loses_objects || !is_owed) << error.what();
    }
  }

  /// Of the objects that belong to tags. Those that a rollback has left ahead of the table stay.
  std::vector<std::string> keys_in_store() const {
    const uint64_t generation = highest_listed(StreamContext(world_.store, {}), key_names::kMoves);
    std::vector<std::string> keys = world_.store->list("objects");
    std::erase_if(keys, [&](const std::string& key) {
      const uint64_t number = key_names::number_of(key).value_or(0);
      return number < key_names::kFirstTagNumber ||
             (world_.highest_lost != 0 && number > key_names::kFirstTagNumber + generation);
    });
    return keys;
  }

  World& world_;
};

}  // namespace weightpulse::test
