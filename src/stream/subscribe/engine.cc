#include <weightpulse/engine.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "patch/collector.h"
#include "stream/read/rebuilt.h"
#include "stream/subscribe/folder.h"
#include "tensor/memory_source.h"
#include "tensor/ranges.h"

namespace weightpulse {
namespace {

/// A version, as far as it can be known without its bytes.
struct Outline {
  Version version;
  Schema schema;
  std::vector<uint64_t> crcs;
};

}  // namespace

struct EngineUpdate::State {
  std::shared_ptr<EngineSubscriber::Impl> subscriber;
  Execution execution;
  uint64_t epoch = 0;
  Synced info;
  Verified verified = Verified::kPatches;
  bool is_complete = false;
  Outline target;
  std::vector<TensorInfo> tensors;
  std::map<size_t, TensorChanges> sparse;
  std::optional<Chain> changes;           ///< Absolute patches from the version that is held.
  std::unique_ptr<const Source> weights;  ///< All of the target, if that is at hand.

  size_t find(std::string_view name) const {
    const std::optional<size_t> t = find_tensor(target.schema, name);
    if (!t) throw NotFound(concat("the update has no tensor ", quote(name)));
    return *t;
  }

  /// Reads tensors whole, showing them to any `visit`, and proves each against the digest.
  void prove(const Source& source, const std::vector<Range>& ranges,
             const std::function<void(const Cell&, ByteView)>& visit = {}) const {
    const std::vector<uint64_t> found =
        scan_crcs(RangeSource(source, ranges), execution, "verifying", visit);
    for (size_t r = 0; r < ranges.size(); ++r) {
      if (found[r] == target.crcs[ranges[r].tensor]) continue;
      throw CorruptData(concat("tensor ", quote(target.schema[ranges[r].tensor].name),
                               " does not match the digest of version ", target.version.sequence));
    }
  }
};

class EngineSubscriber::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::shared_ptr<Store> store, EngineOptions options)
      : wants_(std::move(options.wants)),
        context_(std::move(store), std::move(options.subscriber.stream)),
        tracker_(context_, options.subscriber.max_age) {
    if (!options.host_copy.empty()) host_copy_.emplace(context_, options.host_copy);
  }

  std::optional<EngineUpdate> fetch(Seconds timeout, const Wanted& wanted) {
    const auto call = acquire(calls_);
    if (wanted.sequence == 0U) throw InvalidArgument("sequence numbers start at 1");
    std::unique_lock lock(mutex_);
    const std::shared_ptr<const Outline> held = wanted.complete ? nullptr : held_;
    const uint64_t epoch = epoch_;
    lock.unlock();
    const uint64_t own = held ? held->version.sequence : 0;
    const std::optional<Record> head =
        tracker_.wait(wanted.sequence ? *wanted.sequence - 1 : own, timeout);
    if (!head && wanted.sequence)
      throw NotFound(
          concat(context_.store().name(), " does not offer version ", *wanted.sequence, " yet"));
    // The head is read even so, since the stream may have been replaced.
    if (!head || wanted.sequence == own) return std::nullopt;

    EngineUpdate update;
    reach(context_, tracker_, *head, std::nullopt, [&](RouteFinder& routes, const Record& newest) {
      const Record record = wanted.sequence && wanted.sequence != newest.version.sequence
                                ? routes.record(*wanted.sequence)
                                : newest;
      update.state_ =
          std::make_shared<State>(State{shared_from_this(), context_.execution(), epoch});
      State& state = *update.state_;
      if (held) check_stream_schema(context_, record, held->schema);
      state.info.version = state.target.version = record.version;
      state.is_complete = !held;
      if (host_copy_) {
        read_host_copy(state, routes, record, held.get());
      } else {
        download(state, routes, record, held.get());
      }
      select(state, held.get());
    });
    return update;
  }

  void commit(EngineUpdate::State& state, const std::function<void()>& write) {
    const auto writing = acquire(commits_);
    std::unique_lock lock(mutex_);
    if (state.epoch != epoch_) throw_stale(state.info.version);
    state.epoch = ++epoch_;
    held_.reset();
    lock.unlock();
    try {
      write();
    } catch (...) {
      // Changes cannot be trusted to repair what was written halfway.
      state.epoch = 0;
      throw;
    }
    auto held = std::make_shared<Outline>(state.target);
    lock.lock();
    held_ = std::move(held);
  }

  std::optional<Version> version() const {
    const std::scoped_lock lock(mutex_);
    return held_ ? std::optional(held_->version) : std::nullopt;
  }

 private:
  using State = EngineUpdate::State;

  static void take_outline(State& state, const Index& index) {
    state.target.schema = index.schema;
    state.target.crcs = index.crcs;
  }

  /// The first rank to come advances the copy, and leaves the changes there for the others.
  void read_host_copy(State& state, RouteFinder& routes, const Record& record,
                      const Outline* held) {
    const File lock = host_copy_->lock();
    const auto fitting_changes = [&] {
      return held != nullptr ? host_copy_->changes(held->version.digest, record.version)
                             : std::nullopt;
    };
    std::optional<Patch> changes = fitting_changes();
    if (!changes) {
      state.info = host_copy_->update(routes, record, tracker_.highest(), true);
      changes = fitting_changes();
    }
    state.verified = Verified::kDigest;
    state.weights = host_copy_->open(record);
    if (changes) {
      take_outline(state, state.changes.emplace(std::span(&*changes, 1)).last());
    } else {
      state.target.schema = state.weights->schema();
      state.target.crcs = scan_crcs(*state.weights, state.execution);
      check_rebuilt(digest_of(state.target.schema, state.target.crcs), record.version);
    }
    check_same_schema(state.target.schema, "the stream", state.weights->schema(), "the host copy");
  }

  void download(State& state, RouteFinder& routes, const Record& record, const Outline* held) {
    const auto refuse = [&] {
      throw InvalidArgument(concat(context_.store().name(),
                                   " has relative patches, which need the old weights; ",
                                   "give a host_copy, or publish with the absolute codec"));
    };
    if (record.codec != Codec::kAbsolute) refuse();
    const std::vector<Patch> patches = routes.fetch(
        held != nullptr ? std::optional(held->version.digest) : std::nullopt, record.version,
        [&](const std::string& name, const Cell& /*range*/) { return !wants_ || wants_(name); });
    if (patches.empty()) {
      state.target = {record.version, held->schema, held->crcs};
      return;
    }
    const bool from_anchor = !patches.front().base();
    state.info = {record.version, routes.downloaded(), patches.size() - (from_anchor ? 1 : 0),
                  from_anchor};
    take_outline(state, patches.back().container().index());
    if (from_anchor) {
      state.verified = Verified::kTensors;
      state.weights = std::make_unique<PatchedSource>(nullptr, patches);
    } else {
      if (std::ranges::any_of(patches,
                              [](const Patch& patch) { return patch.codec() != Codec::kAbsolute; }))
        refuse();
      state.changes.emplace(patches);
    }
  }

  /// Lists the tensors, and decodes or proves each now, so that none fails during the pause.
  void select(State& state, const Outline* held) const {
    const Schema& schema = state.target.schema;
    if (held != nullptr) check_same_schema(held->schema, "the engine", schema, "the update");
    std::vector<size_t> sparse;
    std::vector<Range> whole;
    uint64_t bytes = 0;
    for (size_t t = 0; t < schema.size(); ++t) {
      if ((held != nullptr && held->crcs[t] == state.target.crcs[t]) ||
          (wants_ && !wants_(schema[t].name)))
        continue;
      state.tensors.push_back(schema[t]);
      bytes += schema[t].bytes();
      if (state.changes && !gives_whole(*state.changes, t)) {
        sparse.push_back(t);
        state.sparse[t];
      } else if (state.verified != Verified::kDigest) {
        whole.push_back(whole_tensor(schema, t));
      }
    }
    std::ranges::sort(state.tensors, natural_less, &TensorInfo::name);
    parallel_for(sparse.size(), threads_for(state.execution, bytes),
                 [&](size_t i, unsigned /*worker*/) {
                   state.sparse.at(sparse[i]) = collect(*state.changes, sparse[i]);
                 });
    if (!state.weights && state.changes)
      state.weights = std::make_unique<DenseTensors>(*state.changes);
    if (!whole.empty()) state.prove(*state.weights, whole);
  }

  const std::function<bool(const std::string&)> wants_;
  StreamContext context_;
  std::timed_mutex calls_;  ///< Guards the tracker and the host copy.
  HeadTracker tracker_;
  std::optional<SyncedFolder> host_copy_;
  std::timed_mutex commits_;
  mutable std::mutex mutex_;  ///< Guards the rest.
  std::shared_ptr<const Outline> held_;
  uint64_t epoch_ = 1;  ///< Counts commits.
};

std::string_view to_string(Verified verified) {
  return verified == Verified::kDigest    ? "digest"
         : verified == Verified::kTensors ? "tensors"
                                          : "patches";
}

EngineSubscriber::EngineSubscriber(std::shared_ptr<Store> store, EngineOptions options)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(options))) {}

std::optional<EngineUpdate> EngineSubscriber::fetch(Seconds timeout, const Wanted& wanted) {
  return impl_->fetch(timeout, wanted);
}

std::optional<Version> EngineSubscriber::version() const { return impl_->version(); }

const Synced& EngineUpdate::info() const { return state_->info; }
Verified EngineUpdate::verified() const { return state_->verified; }
bool EngineUpdate::is_complete() const { return state_->is_complete; }
const std::vector<TensorInfo>& EngineUpdate::tensors() const { return state_->tensors; }

TensorChanges EngineUpdate::changes(std::string_view name) const {
  const size_t t = state_->find(name);
  if (const auto found = state_->sparse.find(t); found != state_->sparse.end())
    return found->second;
  if (!std::ranges::binary_search(state_->tensors, name, natural_less, &TensorInfo::name))
    return {state_->target.schema[t]};
  return whole(name);
}

TensorChanges EngineUpdate::whole(std::string_view name) const {
  const State& state = *state_;
  const size_t t = state.find(name);
  if (state.verified == Verified::kPatches && !(state.changes && gives_whole(*state.changes, t))) {
    throw InvalidArgument(concat("only the changes to tensor ", quote(name),
                                 " were downloaded; give a host_copy, or fetch a complete update"));
  }
  TensorChanges found = {state.target.schema[t], true, {}, Bytes(state.target.schema[t].bytes())};
  state.prove(*state.weights, {whole_tensor(state.target.schema, t)},
              [&](const Cell& cell, ByteView bytes) {
                std::ranges::copy(bytes, &found.values[cell.offset]);
              });
  return found;
}

void EngineUpdate::check(const Tensor& written) const {
  const size_t t = state_->find(written.info.name);
  const MemorySource source({written});
  check_same_schema({state_->target.schema[t]}, "the stream", source.schema(), "the engine");
  if (scan_crcs(source, state_->execution).front() != state_->target.crcs[t]) {
    throw BaseMismatch(concat("tensor ", quote(written.info.name),
                              " of the engine is not that of version ",
                              state_->info.version.sequence, "; check how it is placed"));
  }
}

void EngineUpdate::commit(const std::function<void()>& write) const {
  state_->subscriber->commit(*state_, write);
}

}  // namespace weightpulse
