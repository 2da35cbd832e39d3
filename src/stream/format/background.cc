#include "stream/format/background.h"

#include <utility>

namespace weightpulse {

std::shared_ptr<Task> Background::replace(std::shared_ptr<Task>& slot, std::shared_ptr<Task> task) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(slot, std::move(task));
}

void Background::run_task(std::function<void()> step, const std::function<void()>& meanwhile) {
  // The steps of a fetch, and the fetches of a loop, follow each other closely.
  constexpr Seconds kLinger{0.05};
  std::shared_ptr<Task> task = replace(last_, nullptr);
  if (!task || !task->restart(step)) task = std::make_shared<Task>(std::move(step), kLinger);
  try {
    if (meanwhile) meanwhile();
    task->wait(Seconds::max());
  } catch (const GaveUp&) {
    replace(left_, task);
    throw;
  } catch (...) {
    task->cancel();
    replace(left_, task);
    throw;
  }
  if (const std::exception_ptr failure = task->failure()) std::rethrow_exception(failure);
  replace(last_, task);
}

void Background::finish() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Task> task = left_;
  lock.unlock();
  if (!task) return;
  task->wait(Seconds::max());
  replace(left_, nullptr);
}

void Background::stop() {
  std::unique_lock lock(mutex_);
  // Keep `left_` set: another thread may be in `finish`, and the next step must not start before
  // this step has ended.
  const std::shared_ptr<Task> task = left_;
  lock.unlock();
  if (task) task->stop();
}

}  // namespace weightpulse
