#pragma once

#include <weightpulse/execution.h>

#include <condition_variable>
#include <mutex>

namespace weightpulse {

using Clock = std::chrono::steady_clock;

/// How long a wait may go without calling `check_interrupt`.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// Runs this thread's innermost InterruptScope, if any.
void check_interrupt();

/// Now plus `wait`, which may be infinite.
Clock::time_point deadline_after(Seconds wait);

/// An interruptible wait. Returns whether `ready` held before the deadline.
template <typename Predicate>
bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                Predicate ready, Clock::time_point deadline = Clock::time_point::max()) {
  while (!changed.wait_until(lock, std::min(deadline, Clock::now() + kInterruptPeriod), ready)) {
    if (Clock::now() >= deadline) return false;
    // The check may take other locks, such as Python's.
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  return true;
}

/// Takes `mutex`, interruptibly.
std::unique_lock<std::timed_mutex> acquire(std::timed_mutex& mutex);

}  // namespace weightpulse
