#pragma once

#include <deque>

#include "simulation/scheduler.h"
#include "support/watched_store.h"

namespace weightpulse::test {

/// Ends a program. No handler for Error sees it.
struct Crash : std::exception {};
/// Stands for Ctrl-C or a lack of memory: the program goes on.
struct Interruption : std::exception {};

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
  static StreamOptions options() { return {.execution = {1}}; }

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
  const Model& truth(const Version& version) {
    EXPECT_EQ(steps_.try_emplace(version.sequence, version.step).first->second, version.step);
    return published.at(version.step);
  }

  Scheduler scheduler;
  const std::shared_ptr<Store> store = memory_store();
  const Codec codec;
  Retention retention;
  uint64_t fault_percent = 0;
  Model weights;                ///< The trainer's.
  std::deque<Model> published;  ///< A step is the place of its weights here.
  std::string last_error;
  std::set<uint64_t> reportable = {0};      ///< The versions that the worker with a name has held.
  std::vector<std::function<void()>> late;  ///< Writes that failed, and will still land.
  std::map<std::string, std::vector<Bytes>> old_copies;  ///< What a cache may still serve.

 private:
  std::map<uint64_t, int64_t> steps_;
};

/// One program's view of the store. Others may run during any call.
class UnreliableStore final : public Store {
 public:
  enum Path : uint8_t { kPlain, kThroughCaches, kSlow };
  UnreliableStore(World& world, Path path) : world_(world), path_(path) {}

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
        [&world = world_, key, copy = bytes.read_all()] {
          if (key.find('/') == std::string::npos) world.old_copies[key].push_back(copy);
          world.store->put(key, BlobView(copy));
          return true;
        },
        true);
  }
  bool create(const std::string& key, const Blob& bytes) override {
    return attempt([store = world_.store, key,
                    copy = bytes.read_all()] { return store->create(key, BlobView(copy)); },
                   true);
  }
  void remove(const std::string& key) override {
    attempt([store = world_.store, key] { return store->remove(key), true; }, true);
  }
  std::vector<std::string> list(const std::string& folder) override {
    return attempt([&] { return world_.store->list(folder); });
  }
  std::string name() const override { return "the store"; }
  bool is_local() const override { return true; }

 private:
  template <typename Call>
  std::invoke_result_t<Call> attempt(const Call& call, bool is_write = false) {
    if (!has_crashed_ && (world_.goes_wrong() || (path_ == kSlow && is_write)))
      world_.scheduler.stall();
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
  bool has_crashed_ = false;
};

inline std::shared_ptr<Store> view_of(World& world, UnreliableStore::Path path) {
  return std::make_shared<UnreliableStore>(world, path);
}

}  // namespace weightpulse::test
