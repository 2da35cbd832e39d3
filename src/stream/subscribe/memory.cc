#include <weightpulse/internal/access.h>

#include "base/text.h"
#include "patch/mirrored.h"
#include "patch/update.h"
#include "stream/format/attachments.h"
#include "stream/read/reader.h"
#include "tensor/memory_source.h"

namespace weightpulse {

/// What a Subscriber keeps from one fetch to the next.
struct MemoryState {
  MemoryState(std::shared_ptr<Store> store, SubscriberOptions options, MutableWeights given,
              std::shared_ptr<Mirror> given_mirror)
      : reader(std::move(store), std::move(options)),
        mirror(std::move(given_mirror)),
        weights(std::move(given)),
        target(std::make_shared<MemoryTarget>(weights)) {}

  Reader reader;
  const std::shared_ptr<Mirror> mirror;
  /// The last committed update. The next fetch frees its GPU memory, since callers often still hold
  /// the update by then, and GPUs are full.
  std::weak_ptr<const Update> committed;
  BriefMutex committed_mutex;
  // The members below belong to whichever fetch the reader is running.
  MutableWeights weights;
  std::shared_ptr<const MemoryTarget> target;
  /// Identifies the stream's layout that `weights` were last checked against.
  std::string attached;
};

/// The holder for tensors in memory, and the update that it prepares.
struct MemoryHolder final : Holder {
  explicit MemoryHolder(std::shared_ptr<MemoryState> owner) : subscriber(std::move(owner)) {}

  /// Checks all the tensors, changed or not, whenever the stream's list of tensors changes.
  void attach(const Record& wanted, const std::optional<Version>& committed) override {
    MemoryState& own = *subscriber;
    has_version = committed.has_value();
    update.reset();
    const std::string layout =
        concat(wanted.tensors.content, wanted.has_views ? wanted.files->content : "",
               wanted.headers.has_value());
    if (own.attached != layout || (own.mirror && own.mirror->has_moved())) {
      own.attached.clear();
      attach_afresh(wanted);
      own.attached = layout;
    }
    differing.reset();
    if (!own.mirror) differing.emplace();
  }

  void attach_afresh(const Record& wanted) const {
    MemoryState& own = *subscriber;
    const StreamContext& context = own.reader.context();
    const Schema schema = read_schema(context, wanted);
    MutableWeights weights = own.weights;
    if (own.mirror) {
      weights =
          own.mirror->attach(schema, wanted.has_views ? read_folder_files(context, wanted).views
                                     : wanted.headers ? "{}"
                                                      : "");
    }
    auto target = std::make_shared<MemoryTarget>(weights, schema);
    check_same_schema(schema, concat("the stream ", context.store().name()), target->schema(),
                      "these weights");
    own.weights = std::move(weights);
    own.target = std::move(target);
  }

  std::optional<Digest> measure() override {
    read_back();
    return scan(*subscriber->target, subscriber->reader.context().execution());
  }

  /// Writing a tensor again from its host copy is a repair too, though it downloads nothing.
  std::string describe_damage() const override {
    if (!has_version || differing->empty()) return "";
    return concat("tensor ", quote(differing->front()), " was altered");
  }

  void prepare(const std::vector<Patch>& patches) override {
    read_back();
    update =
        weightpulse::prepare(patches, subscriber->target, subscriber->reader.context().execution());
  }

  void finish(const Synced& /*synced*/, uint64_t /*highest*/) override {
    if (subscriber->mirror)
      pass_on = subscriber->mirror->stage(names_to_write(update, *differing), update);
  }

  void read_back() {
    if (!differing) differing = subscriber->mirror->read_back();
  }

  const std::shared_ptr<MemoryState> subscriber;
  /// The tensors that differ from their host copy. Empty until the mirror has been read back.
  std::optional<std::vector<std::string>> differing;
  std::optional<Update> update;  ///< Empty if the weights are already right.
  std::function<void()> pass_on;
  bool has_version = false;
  Reader::Ticket ticket;
};

class Subscriber::Impl : public MemoryState {
 public:
  using MemoryState::MemoryState;
  [[gnu::visibility("hidden")]] static std::optional<StreamUpdate> fetch(
      const std::shared_ptr<Impl>& self, const Reader::Request& request);
};

struct StreamUpdate::State {
  MemoryHolder holder;
};

std::optional<StreamUpdate> Subscriber::Impl::fetch(const std::shared_ptr<Impl>& self,
                                                    const Reader::Request& request) {
  std::unique_lock lock(self->committed_mutex);
  const std::shared_ptr<const Update> last = std::exchange(self->committed, {}).lock();
  lock.unlock();
  if (last) free_gpu_memory(last->state());

  StreamUpdate update;
  update.state_ = std::make_shared<StreamUpdate::State>(StreamUpdate::State{MemoryHolder(self)});
  const std::optional<Reader::Ticket> ticket = self->reader.fetch(update.state_->holder, request);
  if (!ticket) return std::nullopt;
  update.state_->holder.ticket = *ticket;
  return update;
}

Subscriber::Subscriber(std::shared_ptr<Store> store, MutableWeights weights,
                       SubscriberOptions options)
    : Subscriber(std::make_shared<Impl>(std::move(store), std::move(options), std::move(weights),
                                        nullptr)) {}

Subscriber Internal::mirrored(std::shared_ptr<Store> store, std::shared_ptr<Mirror> mirror,
                              SubscriberOptions options, MutableWeights weights) {
  return Subscriber(std::make_shared<Subscriber::Impl>(std::move(store), std::move(options),
                                                       std::move(weights), std::move(mirror)));
}

Subscriber::Subscriber(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {
  MemoryHolder holder(impl_);
  impl_->reader.attach(holder);
}

std::optional<StreamUpdate> Subscriber::fetch(Seconds timeout) {
  return Impl::fetch(impl_, {Reader::Request::kNews, timeout});
}

StreamUpdate Subscriber::fetch_current(Seconds timeout, const VersionSelector& version) {
  return *Impl::fetch(impl_, {Reader::Request::kCurrent, timeout, version});
}

void Internal::stop_download(Subscriber& subscriber) { subscriber.impl_->reader.stop_download(); }

Synced Subscriber::sync(Seconds timeout, const VersionSelector& version) {
  const StreamUpdate update = fetch_current(timeout, version);
  update.commit();
  return update.info();
}

std::optional<Version> Subscriber::version() const { return impl_->reader.version(); }

void StreamUpdate::commit() const {
  const std::function<void()> write = [&] {
    if (state_->holder.update) state_->holder.update->commit();
    if (state_->holder.pass_on) state_->holder.pass_on();
  };
  state_->holder.subscriber->reader.commit(
      state_->holder.ticket,
      state_->holder.update || !state_->holder.differing->empty() ? write : nullptr);
  state_->holder.subscriber->reader.announce(state_->holder.ticket);
  if (!state_->holder.update) return;
  const std::scoped_lock lock(state_->holder.subscriber->committed_mutex);
  state_->holder.subscriber->committed =
      std::shared_ptr<const Update>(state_, &*state_->holder.update);
}

const Synced& StreamUpdate::info() const { return state_->holder.ticket.synced; }

TensorChanges StreamUpdate::changes(std::string_view name) const {
  if (!state_->holder.update)
    throw NotFound(concat("the update does not change tensor ", quote(name)));
  return state_->holder.update->changes(name);
}

std::vector<std::string> StreamUpdate::changed_tensors() const {
  return names_to_write(state_->holder.update, *state_->holder.differing);
}

}  // namespace weightpulse
