#pragma once

#include "control/target.h"

namespace weightpulse {

/// The calls that have set a target, and what came of each. The updater's mutex guards this class.
class Calls {
 public:
  struct Call {
    Target target;
    uint64_t ticket = 0;
    Clock::time_point changed = Clock::now();  ///< When the call began, was replaced or ended.
    std::optional<std::string> outcome = {};
  };

  /// Makes `target` the pending one, and returns the caller's ticket.
  uint64_t add(Target target);
  /// The call that the updater is to work on, or null.
  const std::shared_ptr<Call>& pending() const { return pending_; }
  /// Ends `call`, and those that it replaced.
  void end(Call& call, const nlohmann::json& outcome);
  std::optional<std::string> outcome(uint64_t ticket) const;

 private:
  std::map<uint64_t, std::shared_ptr<Call>> calls_;  ///< By ticket. Tickets may share a call.
  std::shared_ptr<Call> pending_;
  uint64_t last_ticket_ = 0;
};

}  // namespace weightpulse
