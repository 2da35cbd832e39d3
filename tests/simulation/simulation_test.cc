// Trainers, workers, a relay, merge, prune, tag and copy share a store and a clock that misbehave,
// and are checked against full copies of all that was published. Each takes its turns on a thread
// of its own, and a seeded scheduler decides who runs. WEIGHTPULSE_SEEDS is "first-last".
#include <sched.h>

#include "base/text.h"
#include "simulation/trainers.h"
#include "simulation/workers.h"
#include "stream/read/route_finder.h"

namespace weightpulse::test {
namespace {

class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : world_(seed), loses_objects_(world_.pick(4) == 0), rolls_back_(world_.pick(3) == 0) {
    World::start_from = world_.pick(4) == 0 ? scratch_ / "start.safetensors" : "";
    if (!World::start_from.empty())
      weightpulse::apply(std::vector{anchor(world_.weights.view())}, World::start_from, {1});
    for (const char* name : {"named", ""})
      workers_.push_back(std::make_unique<MemoryWorker>(world_, name));
    workers_.push_back(std::make_unique<FolderWorker>(world_, scratch_ / "folder"));
    workers_.push_back(std::make_unique<PlacedWorker>(world_));
    const bool has_copy = world_.codec == Codec::kRelative || world_.pick(4) == 0;
    for (int i = 0; i < 2; ++i)
      workers_.push_back(std::make_unique<EngineWorker>(world_, has_copy ? scratch_ / "copy" : "",
                                                        highest_copied_));
    auto naming = std::make_unique<NamingWorker>(world_);
    naming_ = naming.get();
    workers_.push_back(std::move(naming));
    if (world_.pick(rolls_back_ ? 2 : 6) != 0) return;
    relay_.emplace(world_, scratch_ / "relay");
    // The first worker reports to the store, and so reads from it too.
    for (size_t i = 1; i < kWorkers; ++i) {
      if (i + 1 == kWorkers || world_.pick(3) == 0) workers_[i]->stand_behind(*relay_);
    }
  }

  void run() {
    world_.fault_percent = 1 + world_.pick(12);
    for (int turn = 0; turn < kTurns; ++turn) {
      take_turn();
      if (world_.pick(40) == 0) check_every_version();
      if (rolls_back_ && world_.pick(8) == 0) back_up_or_roll_back();
    }
    await_all_turns();
    if (relay_) relay_->is_cut_off = false;
    world_.fault_percent = 0;
    while (!world_.late.empty()) land_one();
    check_every_version();
    if (world_.store->get("head", {})) check_reports();
    // Workers wait until the numbers have passed any that they saw before a rollback.
    for (int tries = 0; tries < 2 * kTurns && newest_sequence() < world_.highest_lost; ++tries) {
      if (!publish(false) || trainer_->flush() != World::kDone) trainer_.reset();
      wait_for_worker();
    }
    // A restarted trainer would find out at once what one that lost track learns by failing.
    // Once objects are lost, only an anchor is sure to give everybody a way forward.
    for (int tries = 0;
         tries < 3 && !(publish(has_lost_something()) && trainer_->flush() == World::kDone);
         ++tries)
      trainer_.reset();
    workers_.front()->follow();
    wait_for_worker();
    trainer_.reset();
    ASSERT_EQ(read_head(StreamContext(world_.store, {})).version.step,
              static_cast<int64_t>(world_.published.size()) - 1)
        << world_.last_error;
    const Digest newest = digest(world_.weights.view(), {1});
    ASSERT_EQ(read_head(StreamContext(world_.store, {})).version.digest, newest);
    check_reports();
    world_.scheduler.now += 1000;  // A relay shares the catalog for a moment.
    for (size_t i = 0; i < workers_.size(); ++i)
      ASSERT_EQ(workers_[i]->settle(), newest) << "worker " << i;
    taggers_.check_after_prune(loses_objects_);
  }

  /// Differs between two runs that made other choices.
  uint64_t fingerprint() { return world_.pick(UINT64_MAX); }

 private:
  static constexpr int kTurns = 40;
  static constexpr size_t kWorkers = 7;

  static bool is_free(std::optional<Task>& turn) { return !turn || turn->wait(Seconds(0)); }

  void await_all_turns() {
    world_.scheduler.await([&] { return std::ranges::all_of(turns_, is_free); });
  }
  uint64_t newest_sequence() const {
    return world_.record_at("head").value_or(Record()).version.sequence;
  }
  bool has_lost_something() const { return loses_objects_ || world_.highest_lost != 0; }

  /// The trainer is not told, and whatever it does in the background goes on.
  void back_up_or_roll_back() {
    await_all_turns();
    if (newest_sequence() == 0) return;
    if (std::exchange(has_backup_, true) && world_.pick(4) != 0) {
      // This leaves records in the relay that are about to be lost.
      for (uint64_t behind = 0; relay_ && behind < 3; ++behind) naming_->fetch_earlier(behind);
      world_.roll_back();
    } else {
      world_.back_up();
    }
  }

  void take_turn() {
    if (relay_ && world_.pick(relay_->is_cut_off ? 4 : 16) == 0)
      relay_->is_cut_off = !relay_->is_cut_off;
    if (!world_.late.empty() && world_.pick(3) == 0) land_one();
    if (world_.pick(4) == 0) world_.scheduler.now += static_cast<double>(world_.pick(40)) - 10;
    if (loses_objects_ && world_.pick(12) == 0) {
      const std::vector<std::string> keys = world_.store->list("objects");
      if (!keys.empty()) world_.store->remove(keys[world_.pick(keys.size())]);
    }
    // The trainer has the last place, and gets a third of the turns.
    const size_t actor = world_.pick(3) == 0 ? turns_.size() - 1 : world_.pick(turns_.size() - 1);
    std::optional<Task>& turn = turns_.at(actor);
    world_.scheduler.await([&] { return is_free(turn); });
    turn.emplace([this, actor] { EXPECT_NO_THROW(act(actor)); });
    world_.scheduler.suspend([&] { return is_free(turn); });
  }

  void act(size_t actor) {
    const auto store = [&] { return view_of(world_, UnreliableStore::kPlain); };
    if (actor < kWorkers) {
      workers_[actor]->follow();
    } else if (actor + 1 == turns_.size()) {
      publish(world_.pick(15) == 0);
      if (trainer_ && world_.pick(8) == 0) restart_unless_fit(trainer_->flush());
      if (world_.pick(4) == 0) wait_for_worker();
      if (world_.pick(20) == 0) trainer_.reset();
    } else if (world_.pick(2) == 0) {
      taggers_.act();
      if (relay_) naming_->follow_tags();
      if (!std::exchange(is_following_tag_, true)) {
        tag_follower_.follow();
        is_following_tag_ = false;
      }
    } else if (world_.pick(4) == 0) {
      world_.survive([&] { copy(store(), mirror_); });
    } else if (world_.pick(2) == 0) {
      world_.survive([&] { merge(store(), {{2, 4}, world_.pick(3) == 0, World::options()}); });
    } else {
      const auto slow = view_of(world_, UnreliableStore::kSlow);
      world_.survive(
          [&] { prune(world_.pick(2) == 0 ? slow : store(), world_.retention, World::options()); });
    }
  }

  /// The others get some turns first, so that the worker may have caught up.
  void wait_for_worker() {
    for (uint64_t turns = world_.pick(8); turns != 0; --turns) world_.scheduler.stall();
    if (trainer_) restart_unless_fit(trainer_->wait_for_worker());
  }

  void check_reports() {
    for (const WorkerStatus& worker : status(world_.store, World::options()).workers) {
      if (worker.sequence == 0) continue;
      ASSERT_THAT(world_.reportable,
                  testing::Contains(testing::Field(&Version::sequence, worker.sequence)));
      if (const auto record = world_.record_at(key_names::numbered("versions", worker.sequence))) {
        ASSERT_TRUE(world_.was_held(record->version)) << "version " << worker.sequence;
      }
    }
  }

  void land_one() {
    const auto next = world_.late.begin() + static_cast<ptrdiff_t>(world_.pick(world_.late.size()));
    (*next)();
    world_.late.erase(next);
  }

  bool restart_unless_fit(World::Outcome outcome) {
    if (outcome == World::kCrashed ||
        (outcome == World::kFailed && world_.last_error.starts_with("Conflict")))
      trainer_.reset();
    return outcome == World::kDone;
  }

  bool publish(bool anchor) {
    Model& weights = world_.weights;
    if (world_.pick(10) == 0 && !world_.published.empty())
      weights = world_.published[world_.pick(world_.published.size())];
    for (uint64_t count = world_.pick(3) * world_.pick(20); count != 0; --count)
      ++weights["w"][world_.pick(1200)];
    const auto step = static_cast<int64_t>(world_.published.size());
    world_.published.push_back(weights);
    if (!trainer_ && world_.fault_percent != 0 && world_.pick(8) == 0)
      return publish_a_checkpoint(step, anchor);
    if (!trainer_ && trainer_.emplace(world_).start() != World::kDone) {
      trainer_.reset();
      return false;
    }
    return restart_unless_fit(trainer_->publish(step, anchor));
  }

  bool publish_a_checkpoint(int64_t step, bool anchor) {
    const std::filesystem::path file = scratch_ / concat(step, ".safetensors");
    weightpulse::apply(std::vector{weightpulse::anchor(world_.weights.view())}, file, {1});
    return World::kDone == world_.survive([&] {
      weightpulse::publish(
          Checkpoint::open(file), view_of(world_, UnreliableStore::kPlain), step,
          {.codec = world_.codec, .retention = world_.retention, .stream = World::options()},
          {.anchor = anchor});
    });
  }

  void check_every_version() {
    check_every_version_of(world_.store);
    if (!has_lost_something() && !rolls_back_) check_every_version_of(mirror_);
  }

  void check_every_version_of(const std::shared_ptr<Store>& store) {
    if (!store->get("head", {})) return;
    const StreamContext context(store, World::options());
    RouteFinder routes(context, read_head(context));
    const History history = routes.read_all();
    // A commit that was under way at a rollback lands on top of versions that are gone.
    if (world_.highest_lost == 0) {
      ASSERT_NO_THROW(routes.throw_any_fault());
    }
    Model rebuilt = world_.weights;
    for (const auto& [sequence, record] : history.records) {
      if (!record || sequence < history.catalog.oldest()) continue;
      try {
        prepare(routes.fetch(std::nullopt, record->version), rebuilt.target(), {1}).commit();
        ASSERT_EQ(rebuilt, world_.truth(record->version));
      } catch (const NeedsStart& error) {
        ASSERT_TRUE(World::start_from.empty()) << error.what();
      } catch (const NotFound& error) {
        ASSERT_TRUE(has_lost_something()) << error.what();
      }
    }
  }

  // In memory, since a disk would spend most of the time on syncing. It is named before the world
  // seeds all random names, so that two runs of one seed do not share it.
  const TemporaryFolder scratch_{"/dev/shm"};
  World world_;
  const bool loses_objects_;
  const bool rolls_back_;
  bool has_backup_ = false;
  uint64_t highest_copied_ = 0;
  Taggers taggers_{world_};
  TagFollower tag_follower_{world_};
  bool is_following_tag_ = false;
  const std::shared_ptr<Store> mirror_ = memory_store();
  std::optional<SimulatedRelay> relay_;
  std::optional<SimulatedTrainer> trainer_;
  std::vector<std::unique_ptr<SimulatedWorker>> workers_;
  NamingWorker* naming_ = nullptr;
  /// The workers, four that merge, prune or tag, and the trainer.
  std::array<std::optional<Task>, kWorkers + 5> turns_;
};

/// Only one thread runs at a time, and passing the turn costs far less within one core.
class OnOneCore {
 public:
  OnOneCore() {
    ::sched_getaffinity(0, sizeof(before_), &before_);
    cpu_set_t one = {};
    CPU_SET(::sched_getcpu(), &one);
    ::sched_setaffinity(0, sizeof(one), &one);
  }
  OnOneCore(const OnOneCore&) = delete;
  OnOneCore& operator=(const OnOneCore&) = delete;
  ~OnOneCore() { ::sched_setaffinity(0, sizeof(before_), &before_); }

 private:
  cpu_set_t before_ = {};
};

TEST(Simulated, StreamsStayExactAndRecover) {
  const std::string seeds = environment("WEIGHTPULSE_SEEDS").value_or("1-1000");
  const uint64_t first = parse_number(split(seeds, '-').front()).value_or(1);
  const uint64_t last = parse_number(split(seeds, '-').back()).value_or(0);
  ASSERT_LE(first, last);
  const OnOneCore pinned;
  for (uint64_t seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    EXPECT_NO_THROW(Simulation(seed).run());
  }
}

TEST(Simulated, ASeedReplaysItsRun) {
  const OnOneCore pinned;
  const auto run = [](uint64_t seed) {
    Simulation simulation(seed);
    simulation.run();
    return simulation.fingerprint();
  };
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    const uint64_t first = run(seed);
    ASSERT_EQ(run(seed), first) << "seed " << seed;
  }
}

}  // namespace
}  // namespace weightpulse::test
