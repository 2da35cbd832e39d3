#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "base/clock.h"
#include "base/interrupt.h"

namespace weightpulse {

/// Work on a thread of its own. Cancelling the task interrupts the library's calls on that thread.
class Task {
 public:
  /// Once the work has ended, the thread stays for up to `linger`, to be given more by `restart`.
  explicit Task(std::function<void()> work, Seconds linger = Seconds(0));
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task();

  /// Takes `work` as the task's new work, unless the thread is busy, cancelled or gone.
  bool restart(std::function<void()>& work);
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
  enum class State : uint8_t { kWorking, kLingering, kGone };

  void run(Seconds linger);
  bool has_ended() const { return state_ != State::kWorking; }

  mutable BriefMutex mutex_;
  BriefCondition changed_;
  std::function<void()> work_;
  State state_ = State::kWorking;
  std::exception_ptr failure_;
  std::atomic<bool> cancelled_ = false;
  const int process_;
  SimulatedClock* const clock_;
  std::thread thread_;
};

}  // namespace weightpulse
