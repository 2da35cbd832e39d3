#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

namespace weightpulse {

// A forked child has only the thread that forked, so a lock that another thread held stays locked
// for ever. Whatever a child can reach therefore has one of two kinds of lock. A fork waits until
// no thread holds a BriefMutex. A fork cannot wait for a Mutex, so a child that tries to take a
// Mutex that was held gets an error.

/// While a ForkDelay lives, a fork on another thread waits. Calls that take the locks of OpenSSL or
/// libcurl need a ForkDelay too. Code within the delay must neither call the user nor wait for
/// another thread, since the thread that forks may hold any lock, such as Python's.
class ForkDelay {
 public:
  ForkDelay() { begin(); }
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay() { end(); }

 private:
  friend class BriefMutex;
  static void begin();
  static void end();
};

/// A mutex that delays forks while held, so a child finds it free and its data consistent.
class BriefMutex {
 public:
  void lock() {
    ForkDelay::begin();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkDelay::end();
  }

 private:
  std::mutex mutex_;
};

/// The condition variable for a BriefMutex. It keeps no list of waiters, since with such a list, as
/// in std::condition_variable, a forked child would wait for its parent's waiters.
class BriefCondition {
 public:
  void notify_all();
  /// May return early. Call this through the interruptible `wait_until` in interrupt.h.
  void wait_until(std::unique_lock<BriefMutex>& lock, std::chrono::steady_clock::time_point end);

 private:
  std::atomic<uint32_t> notices_ = 0;
};

}  // namespace weightpulse
