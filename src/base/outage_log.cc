#include "base/outage_log.h"

namespace weightpulse {

void OutageLog::report(const std::string& message, const std::string& cause) {
  constexpr size_t kMaxCauses = 256;
  {
    const std::scoped_lock lock(mutex_);
    if (causes_.size() == kMaxCauses) causes_.clear();
    if (!causes_.insert(cause).second) return;
  }
  if (warn_) warn_(message);
}

void OutageLog::clear(const std::string& message) {
  {
    const std::scoped_lock lock(mutex_);
    if (causes_.empty()) return;
    causes_.clear();
  }
  if (warn_) warn_(message);
}

bool OutageLog::has_outage() const {
  const std::scoped_lock lock(mutex_);
  return !causes_.empty();
}

}  // namespace weightpulse
