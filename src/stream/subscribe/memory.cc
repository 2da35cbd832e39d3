#include <weightpulse/subscriber.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "stream/format/attachments.h"
#include "stream/read/catch_up.h"
#include "tensor/memory_source.h"

namespace weightpulse {

struct StreamUpdate::State {
  std::shared_ptr<Subscriber::Impl> subscriber;
  Synced info;
  std::optional<Update> update;  ///< Empty if the weights are already right.
  uint64_t epoch = 0;            ///< The subscriber's, while this update may be committed.
};

class Subscriber::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::shared_ptr<Store> store, MutableWeights weights, SubscriberOptions options)
      : context_(std::move(store), std::move(options.stream)),
        tracker_(context_, options.max_age),
        weights_(std::move(weights)),
        target_(weights_) {
    if (const std::optional<Record> head = tracker_.wait(0, Seconds(0))) {
      reach(context_, tracker_, *head, std::nullopt,
            [&](RouteFinder& /*routes*/, const Record& record) { attach(record); });
    }
  }

  std::optional<StreamUpdate> fetch(Seconds timeout) {
    const auto lock = acquire(calls_);
    const std::optional<Version> held = version();
    const std::optional<Record> head = tracker_.wait(held ? held->sequence : 0, timeout);
    if (!head) return std::nullopt;
    return prepare_update(*head, std::nullopt);
  }

  StreamUpdate fetch_current(Seconds timeout, std::optional<int64_t> step) {
    const auto lock = acquire(calls_);
    return prepare_update(tracker_.current(timeout), step);
  }

  void commit(StreamUpdate::State& state) {
    const auto lock = acquire(weights_in_use_);
    if (state.epoch != epoch_) throw_stale(state.info.version);
    state.epoch = ++epoch_;
    if (state.update) {
      set_version(std::nullopt);
      state.update->commit();
    }
    set_version(state.info.version);
  }

  std::optional<Version> version() const {
    const std::scoped_lock lock(version_mutex_);
    return version_;
  }

 private:
  void set_version(const std::optional<Version>& version) {
    const std::scoped_lock lock(version_mutex_);
    version_ = version;
  }

  /// Checks all the tensors, changed or not, whenever the stream's list of them changes.
  void attach(const Record& record) {
    if (attached_ == record.tensors.content) return;
    const Schema schema = read_schema(context_, record);
    MemoryTarget target(weights_, schema);
    check_same_schema(schema, concat("the stream ", context_.store().name()), target.schema(),
                      "these weights");
    target_ = std::move(target);
    attached_ = record.tensors.content;
  }

  StreamUpdate prepare_update(const Record& head, std::optional<int64_t> step) {
    const auto lock = acquire(weights_in_use_);
    StreamUpdate result;
    result.state_ = std::make_shared<StreamUpdate::State>();
    StreamUpdate::State& state = *result.state_;
    state.subscriber = shared_from_this();
    state.epoch = epoch_;
    const Holder holder = {
        version(),
        [&] {
          const Digest digest = scan(target_, context_.execution());
          // From here on we know better than to report the old version.
          if (const auto held = version(); held && held->digest != digest)
            set_version(std::nullopt);
          return digest;
        },
        [&](const std::vector<Patch>& patches) {
          state.update = prepare(patches, weights_, context_.execution());
        },
    };
    reach(context_, tracker_, head, step, [&](RouteFinder& routes, const Record& wanted) {
      attach(wanted);
      state.info = catch_up(context_, routes, wanted.version, holder, guard_);
    });
    return result;
  }

  StreamContext context_;
  std::timed_mutex calls_;  ///< Guards the tracker.
  HeadTracker tracker_;
  std::timed_mutex weights_in_use_;  ///< Guards all from here to the epoch.
  MutableWeights weights_;
  MemoryTarget target_;
  std::string attached_;
  RepairGuard guard_;
  uint64_t epoch_ = 0;  ///< Counts commits.
  mutable std::mutex version_mutex_;
  std::optional<Version> version_;
};

Subscriber::Subscriber(std::shared_ptr<Store> store, MutableWeights weights,
                       SubscriberOptions options)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(weights), std::move(options))) {}

std::optional<StreamUpdate> Subscriber::fetch(Seconds timeout) { return impl_->fetch(timeout); }

StreamUpdate Subscriber::fetch_current(Seconds timeout, std::optional<int64_t> step) {
  return impl_->fetch_current(timeout, step);
}

Synced Subscriber::sync(Seconds timeout, std::optional<int64_t> step) {
  const StreamUpdate update = fetch_current(timeout, step);
  update.commit();
  return update.info();
}

std::optional<Version> Subscriber::version() const { return impl_->version(); }

void StreamUpdate::commit() const { state_->subscriber->commit(*state_); }
const Synced& StreamUpdate::info() const { return state_->info; }

TensorChanges StreamUpdate::changes(std::string_view name) const {
  if (!state_->update) throw NotFound(concat("the update does not change tensor ", quote(name)));
  return state_->update->changes(name);
}

std::vector<std::string> StreamUpdate::changed_tensors() const {
  const std::optional<Update>& update = state_->update;
  return update ? update->changed_tensors() : std::vector<std::string>();
}

}  // namespace weightpulse
