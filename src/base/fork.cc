#include "base/fork.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <thread>

namespace weightpulse {
namespace {

std::atomic<int> waiting_forks = 0;
std::atomic<int> delaying_threads = 0;
thread_local int own_delays = 0;

void let_others_run() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

/// 1 if this thread is inside a ForkDelay. A signal handler may fork there, and must not wait for
/// its own thread.
int own_share() { return own_delays != 0 ? 1 : 0; }

void before_fork() {
  ++waiting_forks;
  while (delaying_threads != own_share()) let_others_run();
}

void after_fork_in_parent() { --waiting_forks; }

void after_fork_in_child() {
  waiting_forks = 0;
  delaying_threads = own_share();
}

[[maybe_unused]] const int kForkHandlers =
    ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

// A fork and a delay each count themselves before checking the other, so both cannot go on.
void ForkDelay::begin() {
  if (own_delays++ != 0) return;
  ++delaying_threads;
  while (waiting_forks != 0) {
    --delaying_threads;
    while (waiting_forks != 0) let_others_run();
    ++delaying_threads;
  }
}

void ForkDelay::end() {
  if (--own_delays == 0) --delaying_threads;
}

void BriefCondition::notify_all() {
  ++notices_;
  ::syscall(SYS_futex, &notices_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

void BriefCondition::wait_until(std::unique_lock<BriefMutex>& lock,
                                std::chrono::steady_clock::time_point end) {
  constexpr int64_t kPerSecond = std::nano::den;
  const std::chrono::nanoseconds left = end - std::chrono::steady_clock::now();
  if (left.count() <= 0) return;
  const timespec timeout = {left.count() / kPerSecond, left.count() % kPerSecond};
  const uint32_t seen = notices_;
  lock.unlock();
  ::syscall(SYS_futex, &notices_, FUTEX_WAIT_PRIVATE, seen, &timeout, nullptr, 0);
  lock.lock();
}

}  // namespace weightpulse
