#pragma once

#include <weightpulse/execution.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/fork.h"

namespace weightpulse {

using Clock = std::chrono::steady_clock;

/// How long a wait may go without calling `check_interrupt`.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// Runs this thread's innermost InterruptScope, if any.
void check_interrupt();

/// A copy of the innermost InterruptScope's check, for a new scope that extends it. May be empty.
std::function<void()> interrupt_check();

/// Now plus `wait`, which may be infinite.
Clock::time_point deadline_after(Seconds wait);

/// An interruptible wait. Returns whether `ready` held before the deadline.
bool wait_until(BriefCondition& changed, std::unique_lock<BriefMutex>& lock,
                const std::function<bool()>& ready,
                Clock::time_point deadline = Clock::time_point::max());
/// As above, for objects that no forked child can reach.
bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const std::function<bool()>& ready,
                Clock::time_point deadline = Clock::time_point::max());

/// Throws InvalidArgument in a forked child of `process`. Call this before waiting for another
/// thread, since a child has none of its parent's other threads.
void check_not_forked(int process);

/// A mutex that may be held for long.
class Mutex {
 public:
  Mutex();
  /// Interruptible. Throws InvalidArgument if the mutex was held when this process was forked.
  std::unique_lock<std::timed_mutex> acquire();

 private:
  std::timed_mutex mutex_;
  std::atomic<int> process_;
};

}  // namespace weightpulse
