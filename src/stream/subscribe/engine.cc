#include <weightpulse/internal/access.h>

#include "base/text.h"
#include "patch/collector.h"
#include "stream/read/reader.h"
#include "stream/subscribe/host_copy.h"
#include "tensor/memory_source.h"

namespace weightpulse {

class EngineSubscriber::Impl {
 public:
  Impl(std::shared_ptr<Store> store, EngineOptions options)
      : wants(std::move(options.wants)),
        reader(std::move(store), std::move(options.subscriber), options.host_copy) {
    if (!options.host_copy.empty())
      host_copy.emplace(reader.context(), options.host_copy, SyncedFolder::Use::kHostCopy);
  }

  const std::function<bool(const std::string&)> wants;
  Reader reader;
  std::optional<SyncedFolder> host_copy;  ///< Used by whichever fetch the reader is running.
  BriefMutex mutex;
  std::shared_ptr<const VersionManifest> written;
};

struct EngineUpdate::State : EngineLoad {
  std::shared_ptr<EngineSubscriber::Impl> subscriber;
  Reader::Ticket ticket;
};

std::string_view to_string(Verified verified) {
  return verified == Verified::kDigest    ? "digest"
         : verified == Verified::kTensors ? "tensors"
                                          : "patches";
}

EngineSubscriber::EngineSubscriber(std::shared_ptr<Store> store, EngineOptions options)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(options))) {}

std::optional<EngineUpdate> EngineSubscriber::fetch(Seconds timeout, const VersionSelector& version,
                                                    bool complete) {
  EngineUpdate update;
  update.state_ = std::make_shared<EngineUpdate::State>();
  EngineUpdate::State& state = *update.state_;
  state.subscriber = impl_;
  state.wants = impl_->wants;
  const HeldManifest held = [this](const std::optional<Version>& committed) {
    const std::scoped_lock lock(impl_->mutex);
    return committed ? impl_->written : nullptr;
  };
  const std::unique_ptr<Holder> holder = impl_->host_copy
                                             ? host_copy_holder(*impl_->host_copy, state, held)
                                             : direct_holder(impl_->reader.context(), state, held);
  const std::optional<Reader::Ticket> ticket = impl_->reader.fetch(
      *holder, {complete ? Reader::Request::kAfresh : Reader::Request::kNews, timeout, version});
  if (!ticket) return std::nullopt;
  state.ticket = *ticket;
  return update;
}

void Internal::stop_download(EngineSubscriber& subscriber) {
  subscriber.impl_->reader.stop_download();
}

std::optional<Version> EngineSubscriber::version() const { return impl_->reader.version(); }

const Synced& EngineUpdate::info() const { return state_->ticket.synced; }
Verified EngineUpdate::verified() const { return state_->verified; }
bool EngineUpdate::is_complete() const { return !state_->held; }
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
  return state.whole(t);
}

void EngineUpdate::check(const Tensor& written) const {
  const size_t t = state_->find(written.info.name);
  const MemorySource source({written});
  check_same_schema({state_->target.schema[t]}, "the stream", source.schema(), "the engine");
  if (scan_crcs(source, state_->execution).front() != state_->target.crcs[t]) {
    throw BaseMismatch(concat("tensor ", quote(written.info.name),
                              " of the engine is not that of version ",
                              state_->target.version.sequence, "; check how it is placed"));
  }
}

void EngineUpdate::commit(const std::function<void()>& write) const {
  EngineSubscriber::Impl& subscriber = *state_->subscriber;
  subscriber.reader.commit(state_->ticket, [&] {
    // Sparse changes cannot repair a half-written model, so a failed write makes the ticket stale.
    const uint64_t epoch = std::exchange(state_->ticket.epoch, 0);
    write();
    const std::scoped_lock lock(subscriber.mutex);
    subscriber.written = std::make_shared<VersionManifest>(state_->target);
    state_->ticket.epoch = epoch;
    state_->lease.reset();
  });
  subscriber.reader.announce(state_->ticket);
}

}  // namespace weightpulse
