#pragma once

#include <deque>
#include <set>

#include "simulation/scheduler.h"
#include "store/stores.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"
#include "stream/format/record.h"
#include "support/watched_store.h"

namespace weightpulse::test {

/// Ends a program. No handler for Error sees it.
struct Crash : std::exception {};
/// Stands for Ctrl-C or a lack of memory: the program goes on.
struct Interruption : std::exception {};

/// Who has changed each tag in the table. A program is known by the number of its view of the
/// store.
struct TagLedger {
  std::map<std::string, std::vector<uint64_t>> writers;  ///< By key, in the order of landing.
  std::map<std::string, Record> table;                   ///< The tags of the newest generation.
  size_t copies_written = 0;
  /// The step that each call has promised by succeeding. It is empty for a deletion.
  std::map<uint64_t, std::optional<int64_t>> promises;
};

/// What the simulated programs share: a store and a clock that misbehave, and the truth.
class World {
 public:
  enum Outcome : uint8_t { kDone, kFailed, kCrashed };

  explicit World(uint64_t seed) : scheduler(seed), codec(static_cast<Codec>(seed % 2)) {
    weights.add("w", DType::kBF16, {600});
    weights.add("counts", DType::kI32, {8});
    weights = scrambled(weights, seed);
    // The costs that schedule anchors count 2 KiB a patch, so at this size they come often.
    retention = {1 + pick(4), 1 + pick(2), Seconds(20.0 * static_cast<double>(pick(3)))};
  }

  uint64_t pick(uint64_t count) { return scheduler.pick(count); }
  bool goes_wrong() { return pick(100) < fault_percent; }
  static StreamOptions options() { return {.execution = {1}, .start_from = start_from}; }
  /// The checkpoint of the first weights, in the runs whose programs are all given one.
  static inline std::string start_from;

  Outcome survive(const std::function<void()>& body) {
    try {
      last_error = error_of(body);
      return last_error == "no error" ? kDone : kFailed;
    } catch (const Interruption&) {
      last_error = "interrupted";
      return kFailed;
    } catch (const Crash&) {
      last_error = "crashed";
      return kCrashed;
    }
  }

  /// Whoever reports `version` must hold these weights, and all must agree on what it is.
  /// A rollback frees numbers for other steps.
  const Model& truth(const Version& version) {
    if (version.step >= first_step_since_rollback_) {
      EXPECT_EQ(steps_.try_emplace(version.sequence, version.step).first->second, version.step);
    }
    return published.at(version.step);
  }

  /// Whether the worker with a name has held these very weights under this number.
  bool was_held(const Version& version) const {
    return std::ranges::any_of(reportable, [&](const Version& held) {
      return held.sequence == version.sequence && held.digest == version.digest;
    });
  }

  /// What the store holds under a key now, if that is a record of this kind.
  std::optional<Record> record_at(const std::string& key, std::string_view kind = "version") const {
    const std::optional<Bytes> sealed = store->get(key, {});
    if (!sealed) return std::nullopt;
    return parse_record(unseal(*sealed, Keyring({}), key).body, key, kind);
  }

  void back_up() { backup_ = {copy_of(*store), tags}; }
  /// Restores the last backup, under every program that is running.
  void roll_back() {
    if (!backup_.store) return;
    for (const std::string& key : store->list("versions"))
      highest_lost = std::max(highest_lost, key_names::number_of(key).value_or(0));
    for (const std::string& key : keys_of(*store)) store->remove(key);
    for (const std::string& key : keys_of(*backup_.store))
      store->put(key, BlobView(read_key(*backup_.store, key)));
    tags = backup_.tags;
    late.clear();
    steps_.clear();
    first_step_since_rollback_ = static_cast<int64_t>(published.size());
  }

  Scheduler scheduler;
  const std::shared_ptr<Store> store = memory_store();
  const Codec codec;
  Retention retention;
  uint64_t fault_percent = 0;
  Model weights;                ///< The trainer's.
  std::deque<Model> published;  ///< A step is the place of its weights here.
  std::string last_error;
  std::vector<Version> reportable;          ///< The versions that the worker with a name has held.
  std::vector<std::function<void()>> late;  ///< Writes that failed, and will still land.
  std::map<std::string, std::vector<Bytes>> old_copies;  ///< What a cache may still serve.
  uint64_t views = 0;
  TagLedger tags;
  std::map<int64_t, std::set<uint64_t>> moves_to;  ///< The moves that have named each step.
  uint64_t highest_lost = 0;  ///< The highest version that was there before a rollback.

 private:
  struct Backup {
    std::shared_ptr<Store> store;
    TagLedger tags;
  };

  Backup backup_;
  int64_t first_step_since_rollback_ = 0;
  std::map<uint64_t, int64_t> steps_;
};

/// One program's view of the store. Others may run during any call.
class UnreliableStore final : public Store {
 public:
  /// A slow program gives way to the others before each write, and a jerky one before many calls.
  enum Path : uint8_t { kPlain, kThroughCaches, kSlow, kJerky };
  UnreliableStore(World& world, Path path) : world_(world), path_(path), id_(++world.views) {}

  uint64_t id() const { return id_; }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    std::optional<Bytes> bytes = attempt([&] { return world_.store->get(key, options); });
    if (path_ != kThroughCaches || !bytes || !world_.goes_wrong()) return bytes;
    const std::vector<Bytes>& old = world_.old_copies[key];
    if (!old.empty()) return old[world_.pick(old.size())];
    if (world_.pick(2) == 0) return std::nullopt;
    bytes->back() ^= 1;
    return bytes;
  }
  void put(const std::string& key, const Blob& bytes) override {
    attempt(
        [&world = world_, id = id_, key, copy = bytes.read_all()] {
          if (is_replaceable(key)) world.old_copies[key].push_back(copy);
          world.store->put(key, BlobView(copy));
          return note_write(world, id, key);
        },
        true);
  }
  bool create(const std::string& key, const Blob& bytes) override {
    return attempt(
        [&world = world_, id = id_, key, copy = bytes.read_all()] {
          return world.store->create(key, BlobView(copy)) && note_write(world, id, key);
        },
        true);
  }
  void remove(const std::string& key) override {
    attempt(
        [&world = world_, id = id_, key] {
          world.store->remove(key);
          return note_write(world, id, key);
        },
        true);
  }
  std::vector<std::string> list(const std::string& folder) override {
    return attempt([&] { return world_.store->list(folder); });
  }
  std::string name() const override { return "the store"; }
  bool is_local() const override { return true; }

 private:
  static bool note_write(World& world, uint64_t id, const std::string& key) {
    if (key_names::is_tag(key)) ++world.tags.copies_written;
    const std::vector<std::string> moves = world.store->list(key_names::kMoves);
    if (moves.empty() || key != moves.back()) return true;
    const std::string body = unseal(read_key(*world.store, key), Keyring({}), key).body;
    const std::map<std::string, Record> before =
        std::exchange(world.tags.table, parse_tag_table(body, key).tags);
    for (const auto& [name, tag] : before) {
      if (!world.tags.table.contains(name)) world.tags.writers["tags/" + name].push_back(id);
    }
    for (const auto& [name, tag] : world.tags.table) {
      world.moves_to[tag.version.step].insert(tag.move);
      if (!before.contains(name) || before.at(name).move != tag.move)
        world.tags.writers["tags/" + name].push_back(id);
    }
    return true;
  }

  template <typename Call>
  std::invoke_result_t<Call> attempt(const Call& call, bool is_write = false) {
    const bool gives_way = (path_ == kSlow && is_write) || (path_ == kJerky && world_.pick(4) == 0);
    if (!has_crashed_ && (gives_way || world_.goes_wrong())) world_.scheduler.stall();
    const uint64_t fault = world_.goes_wrong() ? world_.pick(8) : 8;
    if (has_crashed_ || fault == 0) {
      has_crashed_ = true;
      throw Crash();
    }
    if (fault == 1 && is_write) world_.late.emplace_back(call);
    if (fault <= 2) throw StoreError("the request was lost");
    auto result = call();
    if (fault <= 4) throw StoreError("the reply was lost");
    return result;
  }

  World& world_;
  Path path_;
  uint64_t id_;
  bool has_crashed_ = false;
};

inline std::shared_ptr<UnreliableStore> view_of(World& world, UnreliableStore::Path path) {
  return std::make_shared<UnreliableStore>(world, path);
}

}  // namespace weightpulse::test
