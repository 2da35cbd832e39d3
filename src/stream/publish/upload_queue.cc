#include "stream/publish/upload_queue.h"

#include <utility>

#include "base/backoff.h"

namespace weightpulse {

void UploadQueue::Release::operator()(UploadQueue* queue) const {
  const std::scoped_lock lock(queue->mutex_);
  queue->is_held_ = false;
  queue->changed_.notify_all();
}

UploadQueue::Status UploadQueue::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

uint64_t UploadQueue::backlog() const {
  const std::scoped_lock lock(mutex_);
  uint64_t steps = 0;
  for (const auto& [sequence, count] : steps_in_) steps += count;
  return steps;
}

UploadQueue::Hold UploadQueue::hold(const std::function<bool(const Status&)>& ready,
                                    Seconds timeout) {
  std::unique_lock lock(mutex_);
  wait_until(changed_, lock, [&] { return ready(status_); }, deadline_after(timeout));
  wait_until(changed_, lock, [&] { return status_.state != State::kAdvancing; });
  is_held_ = true;
  return Hold(this);
}

void UploadQueue::push(std::shared_ptr<Job> job, Hold hold) {
  std::unique_lock lock(mutex_);
  ++steps_in_[job->version().sequence];
  waiting_.swap(job);
  status_.has_waiting = true;
  const bool was_idle = status_.state == State::kIdle;
  if (was_idle) enter(State::kStarting);
  lock.unlock();
  // End the replaced step before releasing the hold, since it may still be reading the snapshot.
  job.reset();
  hold.reset();
  if (!was_idle) return;
  if (!background_) {
    drain();
    return;
  }
  try {
    uploader_.emplace([this] { drain(); });
  } catch (...) {
    halt(std::current_exception());
  }
}

/// Call with `mutex_` held. Throws Cancelled in kCancelling, from which the queue may only halt.
void UploadQueue::enter(State state) {
  if (status_.state == State::kCancelling) throw Cancelled("the upload was abandoned");
  status_.state = state;
  changed_.notify_all();
}

void UploadQueue::halt(std::exception_ptr failure) {
  const std::scoped_lock lock(mutex_);
  if (status_.state != State::kCancelling) failure_ = std::move(failure);
  status_.state = State::kHalted;
  changed_.notify_all();
}

void UploadQueue::drain() {
  std::exception_ptr failure;
  try {
    while (const std::shared_ptr<Job> job = start_next()) actions_.upload(*job);
  } catch (...) {
    failure = std::current_exception();
  }
  // Halt outside the catch block, so that this thread is done with the exception before another
  // thread can have it.
  if (failure) halt(std::exchange(failure, nullptr));
}

std::shared_ptr<Job> UploadQueue::start_next() {
  std::unique_lock lock(mutex_);
  enter(waiting_ ? State::kStarting : State::kIdle);
  if (!waiting_) return nullptr;
  // Wait until the previous version is committed, which rank 0 always knows. Another rank would
  // otherwise run ahead, and start a step that slower ranks have yet to replace.
  const uint64_t previous = waiting_->version().sequence - 1;
  Backoff backoff(Seconds(0.005), Seconds(0.25));
  while (!wait_until(
      changed_, lock, [&] { return status_.committed.sequence >= previous; },
      deadline_after(backoff.next()))) {
    lock.unlock();
    const uint64_t head = actions_.read_head();
    lock.lock();
    if (head >= previous) break;
  }
  for (std::shared_ptr<Job> coded; coded != waiting_;) {
    std::shared_ptr<Job> next = waiting_;
    lock.unlock();
    coded = std::move(next);
    coded->await_edits();
    lock.lock();
    wait_until(changed_, lock, [&] { return !is_held_; });
  }
  enter(State::kAdvancing);
  std::shared_ptr<Job> job = started_.emplace_back(std::move(waiting_));
  status_.has_waiting = false;
  lock.unlock();
  actions_.advance(*job);
  lock.lock();
  enter(State::kUploading);
  return job;
}

void UploadQueue::confirm(const Version& committed) {
  // Destroyed after the unlock, since ending a job may wait.
  std::vector<std::shared_ptr<Job>> ended;
  const std::scoped_lock lock(mutex_);
  if (committed.sequence < status_.committed.sequence) return;
  status_.committed = committed;
  steps_in_.erase(steps_in_.begin(), steps_in_.upper_bound(committed.sequence));
  while (!started_.empty() && started_.front()->version().sequence <= committed.sequence) {
    ended.push_back(std::move(started_.front()));
    started_.pop_front();
  }
  changed_.notify_all();
}

void UploadQueue::note_others_ended() {
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Job>& job : started_) job->note_others_ended();
}

void UploadQueue::cancel() {
  const std::scoped_lock lock(mutex_);
  if (status_.is_busy()) uploader_->cancel();
  status_.state = status_.is_busy() ? State::kCancelling : State::kHalted;
}

std::exception_ptr UploadQueue::reset() {
  std::unique_lock lock(mutex_);
  const std::deque<std::shared_ptr<Job>> started = std::exchange(started_, {});
  std::exception_ptr failure = std::exchange(failure_, nullptr);
  std::shared_ptr<Job> waiting = std::exchange(waiting_, nullptr);
  steps_in_.clear();
  status_ = {.committed = status_.committed};
  lock.unlock();
  waiting.reset();
  for (const std::shared_ptr<Job>& job : std::views::reverse(started)) actions_.advance(*job);
  return failure;
}

}  // namespace weightpulse
