#include "base/task.h"

#include <unistd.h>
#include <weightpulse/error.h>

#include <utility>

namespace weightpulse {

Task::Task(std::function<void()> work, Seconds linger)
    : work_(std::move(work)), process_(::getpid()), clock_(SimulatedClock::current()) {
  std::function<void()> body = [this, linger] {
    SimulatedClock::current() = clock_;
    run(linger);
  };
  thread_ = std::thread(clock_ != nullptr ? clock_->enrol(std::move(body)) : std::move(body));
}

void Task::run(Seconds linger) {
  while (true) {
    std::exception_ptr failure;
    try {
      const InterruptScope scope([this] {
        if (cancelled_) throw Cancelled("the work was abandoned");
      });
      // Whatever the work holds is freed as it ends, and not when the Task is.
      std::exchange(work_, {})();
    } catch (...) {
      failure = std::current_exception();
    }
    std::unique_lock lock(mutex_);
    failure_ = std::move(failure);
    state_ = State::kLingering;
    if (linger > Seconds(0)) {
      changed_.notify_all();
      wait_until(
          changed_, lock, [&] { return !has_ended() || cancelled_; }, deadline_after(linger));
    }
    if (!has_ended()) continue;
    state_ = State::kGone;
    changed_.notify_all();
    return;
  }
}

bool Task::restart(std::function<void()>& work) {
  const std::scoped_lock lock(mutex_);
  if (state_ != State::kLingering || cancelled_ || process_ != ::getpid() ||
      clock_ != SimulatedClock::current())
    return false;
  work_ = std::move(work);
  failure_ = nullptr;
  state_ = State::kWorking;
  changed_.notify_all();
  return true;
}

Task::~Task() {
  stop();
  if (process_ == ::getpid()) {
    thread_.join();
  } else {
    // The thread is the parent's, so its handle can be neither joined nor detached.
    new (&thread_) std::thread();
  }
}

void Task::stop() {
  if (process_ != ::getpid()) return;
  cancel();
  const InterruptScope uninterrupted({});
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  wait_until(changed_, lock, [&] { return state_ == State::kGone; });
}

bool Task::wait(Seconds timeout) {
  std::unique_lock lock(mutex_);
  if (has_ended() || timeout == Seconds(0)) return has_ended();
  check_not_forked(process_);
  return wait_until(changed_, lock, [&] { return has_ended(); }, deadline_after(timeout));
}

void Task::await() {
  std::unique_lock lock(mutex_);
  if (!has_ended()) check_not_forked(process_);
  wait_until(changed_, lock, [&] { return has_ended(); });
  if (failure_) std::rethrow_exception(failure_);
}

std::exception_ptr Task::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

}  // namespace weightpulse
