// Trainers, workers, merge, prune and tag share a store and a clock that misbehave, and are checked
// against full copies of all that was published. Each takes its turns on a thread of its own, and a
// seeded scheduler decides who runs. WEIGHTPULSE_SEEDS is "first-last".
#include <sched.h>

#include "base/text.h"
#include "simulation/trainers.h"
#include "simulation/workers.h"
#include "stream/read/route_finder.h"

namespace weightpulse::test {
namespace {

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : world_(seed), loses_objects_(world_.pick(4) == 0) {
    for (const char* name : {"named", ""})
      workers_.push_back(std::make_unique<MemoryWorker>(world_, name));
    workers_.push_back(std::make_unique<FolderWorker>(world_, scratch_ / "folder"));
    workers_.push_back(std::make_unique<PlacedWorker>(world_));
    const bool has_copy = world_.codec == Codec::kRelative || world_.pick(4) == 0;
    for (int i = 0; i < 2; ++i)
      workers_.push_back(std::make_unique<EngineWorker>(world_, has_copy ? scratch_ / "copy" : "",
                                                        highest_copied_));
  }

  void run() {
    world_.fault_percent = 1 + world_.pick(12);
    for (int turn = 0; turn < kTurns; ++turn) {
      take_turn();
      if (world_.pick(40) == 0) check_every_version();
    }
    world_.scheduler.await([&] { return std::ranges::all_of(turns_, is_free); });
    world_.fault_percent = 0;
    while (!world_.late.empty()) land_one();
    check_every_version();
    if (world_.store->get("head", {})) check_tags_and_reports();
    // A restarted trainer would find out at once what one that lost track learns by failing.
    // Once objects are lost, only an anchor is sure to give everybody a way forward.
    for (int tries = 0;
         tries < 3 && !(publish(loses_objects_) && trainer_->flush() == World::kDone); ++tries)
      trainer_.reset();
    trainer_.reset();
    ASSERT_EQ(read_head(StreamContext(world_.store, {})).version.step,
              static_cast<int64_t>(world_.published.size()) - 1)
        << world_.last_error;
    const Digest newest = digest(world_.weights.view(), {1});
    ASSERT_EQ(read_head(StreamContext(world_.store, {})).version.digest, newest);
    for (size_t i = 0; i < workers_.size(); ++i)
      ASSERT_EQ(workers_[i]->settle(), newest) << "worker " << i;
  }

 private:
  static constexpr int kTurns = 40;
  static constexpr size_t kWorkers = 6;

  static bool is_free(std::optional<Task>& turn) { return !turn || turn->wait(Seconds(0)); }

  void take_turn() {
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
      if (world_.pick(20) == 0) trainer_.reset();
    } else if (world_.pick(4) == 0) {
      tag_some_step();
    } else if (world_.pick(2) == 0) {
      world_.survive([&] { merge(store(), {{2, 4}, world_.pick(3) == 0, World::options()}); });
    } else {
      world_.survive([&] { prune(store(), world_.retention, World::options()); });
    }
  }

  void tag_some_step() {
    const std::string name = concat("tag", world_.pick(3));
    const auto step = static_cast<int64_t>(world_.published.size() - world_.pick(4));
    world_.survive([&] {
      const auto store = view_of(world_, UnreliableStore::kPlain);
      EXPECT_EQ(tag(store, name, {.step = step, .stream = World::options()}).step, step);
      EXPECT_EQ(tagged_.try_emplace(name, step).first->second, step);
    });
  }

  void check_tags_and_reports() {
    for (const WorkerStatus& worker : status(world_.store, World::options()).workers)
      ASSERT_THAT(world_.reportable, testing::Contains(worker.sequence));
    for (const auto& [name, step] : tagged_) {
      try {
        Worker worker(world_.store, world_.weights, {{}, World::options()});
        worker.subscriber.fetch_tag(name).commit();
        ASSERT_EQ(worker.model, world_.published.at(step));
      } catch (const NotFound& error) {
        ASSERT_TRUE(loses_objects_) << error.what();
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
          anchor);
    });
  }

  void check_every_version() {
    if (!world_.store->get("head", {})) return;
    const StreamContext context(world_.store, World::options());
    RouteFinder routes(context, read_head(context));
    const History history = routes.read_all();
    ASSERT_NO_THROW(routes.throw_any_fault());
    Model rebuilt = world_.weights;
    for (const auto& [sequence, record] : history.records) {
      if (!record || sequence < history.catalog.oldest()) continue;
      try {
        prepare(routes.fetch(std::nullopt, record->version), rebuilt.target(), {1}).commit();
        ASSERT_EQ(rebuilt, world_.truth(record->version));
      } catch (const NotFound& error) {
        ASSERT_TRUE(loses_objects_) << error.what();
      }
    }
  }

  World world_;
  const bool loses_objects_;
  // In memory, since a disk would spend most of the time on syncing.
  const TemporaryFolder scratch_{"/dev/shm"};
  uint64_t highest_copied_ = 0;
  std::map<std::string, int64_t> tagged_;
  std::optional<SimulatedTrainer> trainer_;
  std::vector<std::unique_ptr<SimulatedWorker>> workers_;
  /// The workers, three that merge, prune or tag, and the trainer.
  std::array<std::optional<Task>, kWorkers + 4> turns_;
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

}  // namespace
}  // namespace weightpulse::test
