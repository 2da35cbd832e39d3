#pragma once

#include <numeric>

#include "base/task.h"
#include "simulation/relay.h"
#include "simulation/taggers.h"
#include "support/engine.h"
#include "support/placed.h"

namespace weightpulse::test {

/// Each of these follows the stream, starts afresh after a crash, and is checked against the truth.
class SimulatedWorker {
 public:
  explicit SimulatedWorker(World& world) : world_(world) {}
  virtual ~SimulatedWorker() = default;

  virtual void follow() = 0;
  /// Goes to the newest version with no faults, and returns what it then holds.
  virtual Digest settle() = 0;
  /// Before its first turn.
  void stand_behind(SimulatedRelay& relay) { relay_ = &relay; }

 protected:
  std::shared_ptr<Store> view() {
    if (relay_ != nullptr) return relay_->view();
    return view_of(world_, UnreliableStore::kThroughCaches);
  }
  static SubscriberOptions options() { return {{}, World::options()}; }

  World& world_;
  SimulatedRelay* relay_ = nullptr;
};

/// A new worker at each turn, which names a version by its number, its step or a tag. It must get
/// what the store itself means by that name, whatever a relay has kept.
class NamingWorker final : public SimulatedWorker {
 public:
  using SimulatedWorker::SimulatedWorker;

  void follow() override { fetch_earlier(world_.pick(6)); }

  /// Asks for the version that is this far behind the head.
  void fetch_earlier(uint64_t behind) {
    const std::shared_ptr<Store> store = own_view();
    // A relay that is cut off can only go by the last head that it saw.
    const std::optional<Record> head = world_.record_at(key_names::kHead);
    if (!head || (relay_ != nullptr && store->get("head", {}) != world_.store->get("head", {})))
      return;
    const uint64_t back = std::min(behind, head->version.sequence - 1);
    const std::optional<Record> wanted =
        world_.record_at(key_names::numbered("versions", head->version.sequence - back));
    if (!wanted) return;
    const std::optional<Version> got = fetch(store, [&](Subscriber& subscriber) {
      return world_.pick(3) == 0
                 ? subscriber.fetch_current(Seconds(0), {.step = wanted->version.step})
                 : subscriber.fetch_current(Seconds(0), {.sequence = wanted->version.sequence});
    });
    EXPECT_EQ(got.value_or(wanted->version).step, wanted->version.step);
  }

  void follow_tags() {
    for (const char* name : Taggers::kNames) {
      if (!world_.tags.writers[Taggers::key_of(name)].empty()) fetch_tag(own_view(), name);
    }
  }

  Digest settle() override {
    for (uint64_t behind = 1; relay_ != nullptr && behind < 4; ++behind) fetch_earlier(behind);
    Worker worker(own_view(), world_.weights, options());
    worker.subscriber.sync();
    return digest(worker.model.view(), {1});
  }

 private:
  std::shared_ptr<Store> own_view() {
    return relay_ != nullptr ? relay_->view() : view_of(world_, UnreliableStore::kPlain);
  }

  std::optional<Version> fetch(const std::shared_ptr<Store>& store,
                               const std::function<StreamUpdate(Subscriber&)>& ask) {
    std::optional<Version> got;
    world_.survive([&] {
      Worker worker(store, world_.weights, options());
      ask(worker.subscriber).commit();
      got = worker.subscriber.version();
      EXPECT_EQ(worker.model, world_.truth(got.value_or(Version())));
    });
    return got;
  }

  void fetch_tag(const std::shared_ptr<Store>& store, const std::string& name) {
    const std::string key = Taggers::key_of(name);
    const std::optional<Record> named = world_.record_at(key, "tag");
    const size_t writes = world_.tags.copies_written;
    const std::optional<Version> got = fetch(store, [&](Subscriber& subscriber) {
      return subscriber.fetch_current(Seconds(0), {.tag = name});
    });
    if (!got || writes != world_.tags.copies_written) return;
    EXPECT_EQ(got, named ? std::optional(named->version) : std::nullopt);
  }
};

/// Follows a tag through caches that may serve any of its earlier moves.
class TagFollower {
 public:
  explicit TagFollower(World& world) : world_(world) {}

  void follow() {
    const World::Outcome outcome = world_.survive([&] {
      if (!worker_) {
        move_ = 0;
        worker_.emplace(view_of(world_, UnreliableStore::kThroughCaches), world_.weights,
                        SubscriberOptions{.stream = World::options(), .tag = Taggers::kNames[0]});
      }
      const std::optional<StreamUpdate> update = worker_->subscriber.fetch();
      if (!update) return;
      update->commit();
      EXPECT_EQ(worker_->model, world_.published.at(update->info().version.step));
      // The earliest move that can have given this version, after the last one.
      const std::set<uint64_t>& moves = world_.moves_to[update->info().version.step];
      const auto move = moves.lower_bound(move_);
      ASSERT_NE(move, moves.end()) << "it went back from move " << move_;
      move_ = *move;
    });
    if (outcome == World::kCrashed) worker_.reset();
  }

 private:
  World& world_;
  std::optional<Worker> worker_;
  uint64_t move_ = 0;
};

/// It may put a commit off until its next fetch is under way.
class MemoryWorker final : public SimulatedWorker {
 public:
  MemoryWorker(World& world, const std::string& name) : SimulatedWorker(world) {
    options_.name = name;
  }

  void follow() override {
    if (!worker_ &&
        world_.survive([&] { worker_.emplace(view(), world_.weights, options_); }) != World::kDone)
      return;
    std::optional<Task> committing;
    if (put_off_) {
      committing.emplace([&, update = *std::exchange(put_off_, std::nullopt)] {
        if (world_.pick(2) == 0) world_.scheduler.stall();
        commit(update);
      });
    } else if (world_.fault_percent != 0 && world_.pick(10) == 0) {
      worker_->model["counts"][world_.pick(32)] ^= 1;
    }
    expected_ = worker_->model;
    std::optional<StreamUpdate> update;
    const World::Outcome outcome = world_.survive([&] {
      update =
          world_.pick(2) == 0 ? worker_->subscriber.fetch() : worker_->subscriber.fetch_current();
    });
    if (committing) world_.scheduler.await([&] { return committing->wait(Seconds(0)); });
    EXPECT_EQ(worker_->model, expected_);
    if (outcome == World::kCrashed) worker_.reset();
    if (update && world_.pick(4) == 0) {
      put_off_ = update;
    } else if (update) {
      commit(*update);
    }
  }

  Digest settle() override {
    // It may have crashed in a report, between its turns.
    if (worker_ && !options_.name.empty() &&
        world_.survive([&] { std::ignore = worker_->subscriber.fetch(); }) == World::kCrashed)
      worker_.reset();
    if (!worker_) worker_.emplace(world_.store, world_.weights, options());
    // One sync may end in the report that repairs keep recurring.
    if (error_of([&] { worker_->subscriber.sync(); }) != "no error") worker_->subscriber.sync();
    return digest(worker_->model.view(), {1});
  }

 private:
  void commit(const StreamUpdate& update) {
    const uint64_t held = worker_->sequence();
    const InterruptScope uninterrupted({});
    if (const std::string error = error_of([&] { update.commit(); }); error != "no error") {
      EXPECT_THAT(error, testing::HasSubstr("stale"));
      return;
    }
    const Version version = update.info().version;
    EXPECT_EQ(worker_->subscriber.version(), version);
    if (!options_.name.empty()) world_.reportable.push_back(version);
    EXPECT_GE(version.sequence, held);
    EXPECT_EQ(worker_->model, expected_ = world_.truth(version));
  }

  SubscriberOptions options_ = options();
  std::optional<Worker> worker_;
  std::optional<StreamUpdate> put_off_;
  Model expected_;
};

inline std::optional<Digest> digest_of_folder(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / "model.safetensors")) return std::nullopt;
  return digest(Checkpoint::open(folder), {1});
}

/// Each sync is a process of its own, so only the folder remembers anything.
class FolderWorker final : public SimulatedWorker {
 public:
  FolderWorker(World& world, std::filesystem::path folder)
      : SimulatedWorker(world), folder_(std::move(folder)) {}

  void follow() override {
    if (world_.goes_wrong()) std::filesystem::remove(folder_ / "model.safetensors");
    std::optional<Digest> expected = digest_of_folder(folder_);
    world_.survive([&] {
      const Version version =
          sync(view(), folder_, {.subscriber = options(), .in_place = held_ % 2 == 1}).version;
      EXPECT_GE(version.sequence, std::exchange(held_, version.sequence));
      expected = digest(world_.truth(version).view(), {1});
    });
    EXPECT_EQ(digest_of_folder(folder_), expected);
  }

  Digest settle() override {
    sync(world_.store, folder_, {.subscriber = options()});
    return digest_of_folder(folder_).value_or(Digest());
  }

 private:
  std::filesystem::path folder_;
  uint64_t held_ = 0;
};

/// One rank of an engine. Ranks with a host copy share `highest`, below which it must never go.
class EngineWorker final : public SimulatedWorker {
 public:
  EngineWorker(World& world, std::filesystem::path host_copy, uint64_t& highest)
      : SimulatedWorker(world),
        options_{.host_copy = std::move(host_copy), .subscriber = options()},
        highest_(highest) {}

  void follow() override {
    if (world_.goes_wrong()) subscriber_.reset();
    if (world_.survive([&] { load(); }) == World::kCrashed) subscriber_.reset();
  }

  Digest settle() override {
    if (error_of([&] { load(); }) != "no error") load();
    return digest(model_.view(), {1});
  }

 private:
  void load() {
    if (!subscriber_) {
      model_ = scrambled(world_.weights, 7);
      subscriber_.emplace(view(), options_);
    }
    const uint64_t floor =
        options_.host_copy.empty() ? subscriber_->version().value_or(Version()).sequence : highest_;
    const std::optional<EngineUpdate> update =
        subscriber_->fetch(Seconds(0), {}, world_.goes_wrong());
    if (!update) return;
    const Version version = update->info().version;
    EXPECT_GE(version.sequence, floor);
    if (!options_.host_copy.empty()) highest_ = std::max(highest_, version.sequence);
    update->commit([&] {
      for (const TensorInfo& tensor : update->tensors())
        write(update->changes(tensor.name), model_);
      if (!world_.goes_wrong()) return;
      model_ = scrambled(model_, 8);
      throw Interruption();
    });
    EXPECT_EQ(subscriber_->version(), version);
    EXPECT_EQ(model_, world_.truth(version));
  }

  EngineOptions options_;
  uint64_t& highest_;
  std::optional<EngineSubscriber> subscriber_;
  Model model_;
};

/// A model with a loader, whose memory is damaged now and then.
class PlacedWorker final : public SimulatedWorker {
 public:
  using SimulatedWorker::SimulatedWorker;

  void follow() override {
    if (world_.survive([&] { load(); }) == World::kCrashed) subscriber_.reset();
  }

  Digest settle() override {
    if (error_of([&] { load(); }) != "no error") load();
    Model held = world_.weights;
    for (const BoxedModel::Box& box : model_->boxes) held[box.placement.tensor] = box.bytes;
    return digest(held.view(), {1});
  }

 private:
  void start() {
    model_ = std::make_shared<BoxedModel>();
    model_->lists.needs_proof = world_.pick(2) == 0;
    for (const Tensor& tensor : world_.weights.view()) {
      std::vector<size_t> order(tensor.info.shape.size());
      std::iota(order.begin(), order.end(), 0);
      model_->add(tensor.info, Extents(order.size()), placed_shape(tensor.info), order);
    }
    model_->after_write = [this] {
      if (world_.goes_wrong()) throw Interruption();
    };
    subscriber_.emplace(view(), model_, PlacedOptions{.subscriber = options()});
  }

  void load() {
    if (!subscriber_) start();
    const uint64_t floor = subscriber_->version().value_or(Version()).sequence;
    if (world_.goes_wrong()) {
      model_->boxes.front().bytes.front() ^= 1;
      if (world_.pick(2) == 0) error_of([&] { subscriber_->prove(); });
      is_damaged_ = true;
    }
    // Only news or a proof shows damage.
    if (is_damaged_ && world_.fault_percent == 0) error_of([&] { subscriber_->prove(); });
    const std::optional<PlacedUpdate> update = subscriber_->fetch();
    if (!update) return;
    update->commit();
    is_damaged_ = false;
    EXPECT_GE(update->info().version.sequence, floor);
    EXPECT_TRUE(model_->holds(world_.truth(update->info().version)));
  }

  std::shared_ptr<BoxedModel> model_;
  std::optional<PlacedSubscriber> subscriber_;
  bool is_damaged_ = false;
};

}  // namespace weightpulse::test
