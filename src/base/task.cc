#include "base/task.h"

#include <unistd.h>
#include <weightpulse/error.h>

#include <utility>

#include "base/clock.h"

namespace weightpulse {

Task::Task(std::function<void()> work) : process_(::getpid()) {
  SimulatedClock* simulated = SimulatedClock::current();
  std::function<void()> body = [this, simulated, work = std::move(work)]() mutable {
    SimulatedClock::current() = simulated;
    std::exception_ptr failure;
    try {
      const InterruptScope scope([this] {
        if (cancelled_) throw Cancelled("the work was abandoned");
      });
      // Whatever the work holds is freed as it ends, and not when the Task is.
      std::exchange(work, {})();
    } catch (...) {
      failure = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
    has_ended_ = true;
    changed_.notify_all();
  };
  thread_ = std::thread(simulated != nullptr ? simulated->enrol(std::move(body)) : std::move(body));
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
  wait_until(changed_, lock, [&] { return has_ended_; });
}

bool Task::wait(Seconds timeout) {
  std::unique_lock lock(mutex_);
  if (has_ended_ || timeout == Seconds(0)) return has_ended_;
  check_not_forked(process_);
  return wait_until(changed_, lock, [&] { return has_ended_; }, deadline_after(timeout));
}

void Task::await() {
  std::unique_lock lock(mutex_);
  if (!has_ended_) check_not_forked(process_);
  wait_until(changed_, lock, [&] { return has_ended_; });
  if (failure_) std::rethrow_exception(failure_);
}

std::exception_ptr Task::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

}  // namespace weightpulse
