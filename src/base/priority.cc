#include "base/priority.h"

#include <algorithm>
#include <utility>

namespace weightpulse {
namespace {

thread_local Priority* innermost_priority = nullptr;

}  // namespace

Priority::Urgent::Urgent(Priority& priority) : priority_(priority) {
  const std::scoped_lock lock(priority.mutex_);
  if (priority.urgent_++ != 0) return;
  const Clock::time_point now = Clock::now();
  priority.credit_ = std::min<Seconds>(kLongestPause, priority.credit_ + (now - priority.since_));
  priority.since_ = now;
}

Priority::Urgent::~Urgent() {
  const std::scoped_lock lock(priority_.mutex_);
  if (--priority_.urgent_ != 0) return;
  const Clock::time_point now = Clock::now();
  // Once the credit was spent, the other work ran and earned new credit.
  priority_.credit_ = std::chrono::abs(priority_.credit_ - (now - priority_.since_));
  priority_.since_ = now;
  priority_.changed_.notify_all();
}

Priority::Behind::Behind(Priority* priority)
    : outer_(std::exchange(innermost_priority, priority)) {}

Priority::Behind::~Behind() { innermost_priority = outer_; }

Priority* Priority::ahead() { return innermost_priority; }

void Priority::give_way() {
  Priority* priority = innermost_priority;
  if (priority == nullptr) return;
  std::unique_lock lock(priority->mutex_);
  wait_until(
      priority->changed_, lock, [&] { return priority->urgent_ == 0; },
      deadline_after(priority->credit_ - (Clock::now() - priority->since_)));
}

}  // namespace weightpulse
