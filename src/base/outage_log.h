#pragma once

#include <functional>
#include <set>
#include <string>

#include "base/fork.h"

namespace weightpulse {

using Warn = std::function<void(const std::string&)>;

/// Logs an outage once when it begins and once when it ends, however many calls fail. Threads may
/// share the log.
class OutageLog {
 public:
  explicit OutageLog(Warn warn) : warn_(std::move(warn)) {}

  /// Logs `message`, unless that `cause` has been reported since the last `clear`.
  void report(const std::string& message, const std::string& cause = "");
  /// Ends the outage, and logs `message` if anything had been reported.
  void clear(const std::string& message);
  bool has_outage() const;

 private:
  const Warn warn_;
  mutable BriefMutex mutex_;
  std::set<std::string> causes_;
};

}  // namespace weightpulse
