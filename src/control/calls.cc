#include "control/calls.h"

namespace weightpulse {
namespace {

/// A replaced call hears of it once the later call has ended, or after this long. Callers that
/// heard at once, and called again, would keep replacing each other's targets.
constexpr Seconds kLongestSuspense{5};
constexpr Seconds kOutcomeLife{30};

std::string replaced() {
  return text_of(json_of(Conflict("a later call has given the server another target")));
}

}  // namespace

uint64_t Calls::add(Target target) {
  std::erase_if(calls_, [&](const auto& entry) {
    return entry.second != pending_ && Clock::now() - entry.second->changed > kOutcomeLife;
  });
  const uint64_t ticket = ++last_ticket_;
  const bool is_repeat = pending_ && pending_->target.asks_the_same(target);
  // Any other name than a sequence number may mean a later version by now.
  if (!is_repeat || !target.version.sequence) {
    const auto call = std::make_shared<Call>(Call{std::move(target), ticket});
    if (pending_) pending_->changed = Clock::now();
    for (auto& [number, earlier] : calls_) {
      if (is_repeat && earlier == pending_) earlier = call;
    }
    pending_ = call;
  }
  calls_[ticket] = pending_;
  return ticket;
}

void Calls::end(Call& call, const nlohmann::json& outcome) {
  call.outcome = text_of(outcome);
  for (const auto& [ticket, each] : calls_) {
    if (each->ticket < call.ticket && !each->outcome) each->outcome = replaced();
  }
  call.changed = Clock::now();
  if (pending_.get() == &call) pending_.reset();
}

std::optional<std::string> Calls::outcome(uint64_t ticket) const {
  const auto found = calls_.find(ticket);
  if (found == calls_.end()) return replaced();
  const Call& call = *found->second;
  const bool is_overdue = &call != pending_.get() && Clock::now() - call.changed > kLongestSuspense;
  return !call.outcome && is_overdue ? replaced() : call.outcome;
}

}  // namespace weightpulse
