// A publisher, workers, merge and prune share a store and a clock that misbehave, and are checked
// against full copies of all that was published. They run on one thread: during any call to the
// store, another of them may take a whole turn. WEIGHTPULSE_SEEDS is "first-last".
#include "base/clock.h"
#include "base/text.h"
#include "stream/read/route_finder.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// Ends a program. No handler for Error sees it.
struct Crash : std::exception {};

class Simulation;

/// One program's view of the store.
class UnreliableStore final : public Store {
 public:
  UnreliableStore(Simulation& world, bool is_reader) : world_(world), is_reader_(is_reader) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override;
  void put(const std::string& key, const Blob& bytes) override;
  bool create(const std::string& key, const Blob& bytes) override;
  void remove(const std::string& key) override;
  std::vector<std::string> list(const std::string& folder) override;
  std::string name() const override { return "the store"; }
  bool is_local() const override { return true; }

 private:
  template <typename Call>
  std::invoke_result_t<Call> attempt(const Call& call, bool may_land_late = false);

  Simulation& world_;
  bool is_reader_;
  bool has_crashed_ = false;
};

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : random_(seed), codec_(static_cast<Codec>(seed % 2)) {
    weights_.add("w", DType::kBF16, {600});
    weights_.add("counts", DType::kI32, {8});
    weights_ = scrambled(weights_, seed);
    // The costs that schedule anchors count 2 KiB a patch, so at this size they come often.
    retention_ = {1 + pick(4), 1 + pick(2), Seconds(20.0 * static_cast<double>(pick(3)))};
  }

  void run() {
    fault_percent = 1 + pick(12);
    // Short runs find most faults, and cost far less.
    for (uint64_t turns = 10 + pick(1 + pick(50)); turns != 0; --turns) {
      take_turn();
      if (pick(40) == 0) check_every_version();
    }
    fault_percent = 0;
    while (!late.empty()) land_one();
    check_every_version();
    // A restarted trainer would find out at once what one that lost track learns by failing.
    for (int tries = 0; tries < 3 && !publish(); ++tries) publisher_.reset();
    ASSERT_EQ(inspect(store).versions.back().step, static_cast<int64_t>(published_.size()) - 1)
        << last_error_;
    for (std::unique_ptr<Worker>& worker : workers_) {
      if (!worker)
        worker = std::make_unique<Worker>(store, weights_, SubscriberOptions{{}, options()});
      // One sync may end in the report that repairs keep recurring.
      if (error_of([&] { worker->subscriber.sync(); }) != "no error") worker->subscriber.sync();
      ASSERT_EQ(worker->model, weights_);
    }
  }

  uint64_t pick(uint64_t count) { return random_() % count; }
  bool goes_wrong() { return pick(100) < fault_percent; }

  void take_turn() {
    if (!late.empty() && pick(3) == 0) land_one();
    if (pick(4) == 0) clock_.now += static_cast<double>(pick(40)) - 10;
    const uint64_t actor = pick(busy_.size() + 3) % busy_.size();
    if (std::exchange(busy_.at(actor), true)) return;
    if (actor == 0 || actor == 1) {
      if (!busy_.at(1 - actor)) publish();
    } else if (actor < 2 + workers_.size()) {
      follow(workers_.at(actor - 2));
    } else if (actor % 2 == 0) {
      survive([&] { merge(view(false), {{2, 4}, pick(3) == 0, options()}); });
    } else {
      survive([&] { prune(view(false), retention_, options()); });
    }
    busy_.at(actor) = false;
  }

  const std::shared_ptr<Store> store = memory_store();
  uint64_t fault_percent = 0;
  std::vector<std::function<void()>> late;  ///< Writes that failed, and will still land.
  std::map<std::string, std::vector<Bytes>> old_copies;  ///< What a cache may still serve.

 private:
  static StreamOptions options() { return {.execution = {1}}; }
  std::shared_ptr<Store> view(bool is_reader) {
    return std::make_shared<UnreliableStore>(*this, is_reader);
  }

  void land_one() {
    const auto next = late.begin() + static_cast<ptrdiff_t>(pick(late.size()));
    (*next)();
    late.erase(next);
  }

  enum Outcome : uint8_t { kDone, kFailed, kCrashed };
  Outcome survive(const std::function<void()>& body) {
    try {
      last_error_ = error_of(body);
      return last_error_ == "no error" ? kDone : kFailed;
    } catch (const Crash&) {
      return kCrashed;
    }
  }

  /// The step is the place of its weights in `published_`.
  bool publish() {
    if (pick(10) == 0 && !published_.empty()) weights_ = published_[pick(published_.size())];
    for (uint64_t count = pick(3) * pick(20); count != 0; --count) ++weights_["w"][pick(1200)];
    published_.push_back(weights_);
    const Outcome outcome = survive([&] {
      if (!publisher_)
        publisher_.emplace(
            view(false),
            PublisherOptions{.codec = codec_, .retention = retention_, .stream = options()});
      publisher_->publish(weights_.view(), static_cast<int64_t>(published_.size()) - 1,
                          pick(15) == 0);
    });
    if (outcome == kCrashed || last_error_.starts_with("Conflict")) publisher_.reset();
    return outcome == kDone;
  }

  void follow(std::unique_ptr<Worker>& worker) {
    if (survive([&] {
          if (!worker)
            worker =
                std::make_unique<Worker>(view(true), weights_, SubscriberOptions{{}, options()});
        }) != kDone)
      return;
    const bool is_altered = fault_percent != 0 && pick(10) == 0;
    if (is_altered) worker->model["counts"][pick(32)] ^= 1;
    const Model before = worker->model;
    const uint64_t held = worker->sequence();
    std::optional<StreamUpdate> update;
    const Outcome outcome = survive([&] {
      update = pick(2) == 0 ? worker->subscriber.fetch() : worker->subscriber.fetch_current();
    });
    EXPECT_EQ(worker->model, before);
    if (outcome == kCrashed) worker.reset();
    if (!update) return;
    update->commit();
    const Version version = update->info().version;
    EXPECT_EQ(worker->subscriber.version(), version);
    EXPECT_GE(version.sequence, held);
    EXPECT_EQ(worker->model, published_.at(version.step));
    EXPECT_EQ(steps_.try_emplace(version.sequence, version.step).first->second, version.step);
  }

  void check_every_version() {
    if (!store->get("head", {})) return;
    const StreamContext context(store, options());
    RouteFinder routes(context, read_head(context));
    const History history = routes.read_all();
    ASSERT_NO_THROW(routes.throw_any_fault());
    Model rebuilt = weights_;
    for (const auto& [sequence, record] : history.records) {
      if (!record || sequence < history.catalog.oldest()) continue;
      prepare(routes.fetch(std::nullopt, record->version), rebuilt.target(), {1}).commit();
      ASSERT_EQ(rebuilt, published_.at(record->version.step));
    }
  }

  SimulatedClock clock_;
  Random random_;
  Codec codec_;
  Retention retention_;
  Model weights_;
  std::vector<Model> published_;
  std::map<uint64_t, int64_t> steps_;  ///< What workers found under each sequence number.
  std::string last_error_;
  std::optional<Publisher> publisher_;
  std::array<std::unique_ptr<Worker>, 3> workers_;
  std::array<bool, 9> busy_ = {};  ///< The publisher has two places, and merge and prune two each.
};

template <typename Call>
std::invoke_result_t<Call> UnreliableStore::attempt(const Call& call, bool may_land_late) {
  if (!has_crashed_ && world_.goes_wrong()) world_.take_turn();
  const uint64_t fault = world_.goes_wrong() ? world_.pick(8) : 8;
  if (has_crashed_ || fault == 0) {
    has_crashed_ = true;
    throw Crash();
  }
  if (fault == 1 && may_land_late) world_.late.emplace_back(call);
  if (fault <= 2) throw StoreError("the request was lost");
  auto result = call();
  if (fault <= 4) throw StoreError("the reply was lost");
  return result;
}

std::optional<Bytes> UnreliableStore::get(const std::string& key, const ReadOptions& options) {
  std::optional<Bytes> bytes = attempt([&] { return world_.store->get(key, options); });
  // Only workers read through caches.
  if (!is_reader_ || !bytes || !world_.goes_wrong()) return bytes;
  const std::vector<Bytes>& old = world_.old_copies[key];
  if (!old.empty()) return old[world_.pick(old.size())];
  if (world_.pick(2) == 0) return std::nullopt;
  bytes->back() ^= 1;
  return bytes;
}

void UnreliableStore::put(const std::string& key, const Blob& bytes) {
  attempt(
      [&world = world_, key, copy = bytes.read_all()] {
        if (key.find('/') == std::string::npos) world.old_copies[key].push_back(copy);
        world.store->put(key, BlobView(copy));
        return true;
      },
      true);
}

bool UnreliableStore::create(const std::string& key, const Blob& bytes) {
  return attempt([store = world_.store, key,
                  copy = bytes.read_all()] { return store->create(key, BlobView(copy)); },
                 true);
}

void UnreliableStore::remove(const std::string& key) {
  attempt([store = world_.store, key] { return store->remove(key), true; }, true);
}

std::vector<std::string> UnreliableStore::list(const std::string& folder) {
  return attempt([&] { return world_.store->list(folder); });
}

TEST(Simulated, StreamsStayExactAndRecover) {
  const std::string seeds = environment("WEIGHTPULSE_SEEDS").value_or("1-1000");
  const uint64_t first = parse_number(split(seeds, '-').front()).value_or(1);
  const uint64_t last = parse_number(split(seeds, '-').back()).value_or(0);
  ASSERT_LE(first, last);
  for (uint64_t seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    EXPECT_NO_THROW(Simulation(seed).run());
  }
}

}  // namespace
}  // namespace weightpulse::test
