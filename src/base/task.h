#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "base/interrupt.h"

namespace weightpulse {

/// Work on a thread of its own. Cancelling the task interrupts the library's calls on that thread.
class Task {
 public:
  explicit Task(std::function<void()> work);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task();

  /// Cancels the work and waits until it has ended, as the destructor does.
  void stop();
  void cancel() { cancelled_ = true; }
  /// Whether the work ended within `timeout`. In a forked child, throws rather than wait.
  bool wait(Seconds timeout);
  /// Waits until the work has ended, and rethrows any exception from the work.
  void await();
  /// The exception that ended the work, or null.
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
