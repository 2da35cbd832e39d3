#include <weightpulse/internal/access.h>

#include "base/text.h"
#include "group/collectives.h"
#include "stream/subscribe/placed_holder.h"

namespace weightpulse {

class PlacedSubscriber::Impl : public PlacedState {
  using PlacedState::PlacedState;
};

struct PlacedUpdate::State {
  State(std::shared_ptr<PlacedState> owner, bool complete)
      : subscriber(std::move(owner)), holder(*subscriber, complete) {}

  std::shared_ptr<PlacedState> subscriber;
  PlacedHolder holder;
  Reader::Ticket ticket;
};

PlacedSubscriber::PlacedSubscriber(std::shared_ptr<Store> store, std::shared_ptr<PlacedModel> model,
                                   PlacedOptions options, std::shared_ptr<Group> group)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(model), std::move(options),
                                   std::move(group))) {}

std::optional<PlacedUpdate> PlacedSubscriber::fetch(Seconds timeout, const VersionSelector& version,
                                                    bool complete) {
  const auto lock = impl_->busy.acquire();
  impl_->written_edits = {};
  impl_->rank_count = agree(*impl_->group, "request", [&](WireWriter& out) {
    out.fixed(complete);
    out.fixed(impl_->host_copy.has_value());
  });
  PlacedUpdate update;
  update.state_ = std::make_shared<PlacedUpdate::State>(impl_, complete);
  const auto kind =
      version.is_newest() && !complete ? Reader::Request::kNews : Reader::Request::kAny;
  const std::optional<Reader::Ticket> ticket = impl_->reader.fetch(
      update.state_->holder,
      {.kind = kind, .timeout = timeout, .version = version, .expires_tickets = true});
  if (!ticket) return std::nullopt;
  update.state_->ticket = *ticket;
  return update;
}

Proof PlacedSubscriber::prove() {
  PlacedState& own = *impl_;
  const auto lock = own.busy.acquire();
  own.written_edits = {};
  if (!own.reader.version()) throw BaseMismatch("the model holds no version");
  const auto compare = [&] {
    own.place(own.weights->schema());
    const TensorCrcs measured = own.weights->measure();
    own.weights->accept(measured, &own.written->crcs);
    const std::vector<size_t> damaged = own.weights->differing(measured, own.written->crcs);
    if (damaged.empty()) return;
    own.reader.forget();
    throw BaseMismatch(concat("the model is no longer version ", own.written->version.sequence,
                              ": ", own.weights->describe_differing(damaged)));
  };
  own.reader.reporter().watch([&] { own.group->together(compare); });
  return own.weights->proof();
}

std::optional<Version> PlacedSubscriber::version() const { return impl_->reader.version(); }

void Internal::stop_download(PlacedSubscriber& subscriber) {
  subscriber.impl_->reader.stop_download();
}

const Synced& PlacedUpdate::info() const { return state_->ticket.synced; }
bool PlacedUpdate::is_empty() const {
  return state_->holder.plan() == PlacedHolder::Plan::kNothing;
}
bool PlacedUpdate::is_complete() const { return state_->holder.needs_anchor(); }

void PlacedUpdate::commit() const {
  Reader& reader = state_->subscriber->reader;
  const auto lock = state_->subscriber->busy.acquire();
  reader.commit(state_->ticket, [&] {
    state_->ticket.epoch = 0;  // Whatever comes of this commit, the update cannot be used again.
    state_->holder.write();
  });
  reader.announce(state_->ticket);
}

}  // namespace weightpulse
