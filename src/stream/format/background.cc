#include "stream/format/background.h"

#include <utility>

namespace weightpulse {

std::shared_ptr<Task> Background::replace_left(std::shared_ptr<Task> task) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(left_, std::move(task));
}

void Background::run_task(std::function<void()> step, const std::function<void()>& meanwhile) {
  const auto task = std::make_shared<Task>(std::move(step));
  try {
    if (meanwhile) meanwhile();
    task->wait(Seconds::max());
  } catch (const GaveUp&) {
    replace_left(task);
    throw;
  } catch (...) {
    task->cancel();
    replace_left(task);
    throw;
  }
  if (const std::exception_ptr failure = task->failure()) std::rethrow_exception(failure);
}

void Background::finish() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Task> task = left_;
  lock.unlock();
  if (!task) return;
  task->wait(Seconds::max());
  replace_left(nullptr);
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
