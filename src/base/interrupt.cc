#include "base/interrupt.h"

#include <unistd.h>
#include <weightpulse/error.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "base/clock.h"

namespace weightpulse {
namespace {

thread_local const std::function<void()>* innermost_check = nullptr;

template <typename Condition, typename Lock>
bool wait_interruptibly(Condition& changed, Lock& lock, const std::function<bool()>& ready,
                        Clock::time_point deadline) {
  if (SimulatedClock* simulated = SimulatedClock::current()) {
    while (!ready()) {
      lock.unlock();
      simulated->suspend(ready);
      check_interrupt();
      lock.lock();
      if (deadline != Clock::time_point::max()) break;
    }
    return ready();
  }
  Clock::time_point next_check = Clock::now() + kInterruptPeriod;
  while (!ready()) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (now < next_check) {
      changed.wait_until(lock, std::min(deadline, next_check));
      continue;
    }
    // The check may take other locks, such as Python's.
    lock.unlock();
    check_interrupt();
    lock.lock();
    next_check = Clock::now() + kInterruptPeriod;
  }
  return true;
}

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost_check, &check_)) {}

InterruptScope::~InterruptScope() { innermost_check = outer_; }

void check_interrupt() {
  if (innermost_check != nullptr && *innermost_check) (*innermost_check)();
}

std::function<void()> interrupt_check() {
  return innermost_check != nullptr ? *innermost_check : nullptr;
}

bool wait_until(BriefCondition& changed, std::unique_lock<BriefMutex>& lock,
                const std::function<bool()>& ready, Clock::time_point deadline) {
  return wait_interruptibly(changed, lock, ready, deadline);
}

bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const std::function<bool()>& ready, Clock::time_point deadline) {
  return wait_interruptibly(changed, lock, ready, deadline);
}

Clock::time_point deadline_after(Seconds wait) {
  constexpr Seconds kCentury = std::chrono::years(100);
  const Seconds bounded = wait > Seconds(0) ? std::min(wait, kCentury) : Seconds(0);
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(bounded);
}

void check_not_forked(int process) {
  if (process == ::getpid()) return;
  throw InvalidArgument(
      "another thread was using this object when the process forked, so the child cannot; create "
      "a new one in this process");
}

Mutex::Mutex() : process_(::getpid()) {}

std::unique_lock<std::timed_mutex> Mutex::acquire() {
  std::unique_lock lock(mutex_, std::defer_lock);
  // ThreadSanitizer understands timed locks on the system clock only.
  while (!lock.try_lock_until(std::chrono::system_clock::now() + kInterruptPeriod)) {
    check_not_forked(process_);
    check_interrupt();
  }
  process_ = ::getpid();
  return lock;
}

}  // namespace weightpulse
