#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "base/interrupt.h"

namespace weightpulse {

/// Work on a thread of its own. Cancelling it interrupts the library's calls on that thread.
class Task {
 public:
  explicit Task(std::function<void()> work);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task();

  /// Cancels it, and waits until it has ended, as the destructor does.
  void stop();
  void cancel() { cancelled_ = true; }
  /// Whether it ended within `timeout`. In a forked child, it throws rather than wait.
  bool wait(Seconds timeout);
  /// Waits until it has ended, and throws what it threw.
  void await();
  /// What it threw, if it has ended so.
  std::exception_ptr failure() const;

 private:
  mutable BriefMutex mutex_;
  BriefCondition changed_;
  bool has_ended_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> cancelled_ = false;
  const int process_;
  std::thread thread_;
};

}  // namespace weightpulse
