#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

namespace weightpulse {

// A forked child has only the thread that forked, so a lock that another thread held stays locked
// for ever. Whatever a child can reach therefore has one of two kinds of lock. A fork waits until
// no thread holds a BriefMutex. It cannot wait for a Mutex, so the child gets an error from that.

/// While one lives, a fork on another thread waits. It also goes around calls that take the locks
/// of OpenSSL or libcurl. The code within must neither call the user nor wait for another thread,
/// since the thread that forks may hold any lock, such as Python's.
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

/// A mutex that is a ForkDelay while it is held. A child finds it free, and what it guards whole.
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

/// The condition variable for a BriefMutex. It keeps no list of waiters, since a standard one would
/// have a child wait for those of its parent.
class BriefCondition {
 public:
  void notify_all();
  /// It may return early. Use it through the `wait_until` that can be interrupted.
  void wait_until(std::unique_lock<BriefMutex>& lock, std::chrono::steady_clock::time_point end);

 private:
  std::atomic<uint32_t> notices_ = 0;
};

}  // namespace weightpulse
