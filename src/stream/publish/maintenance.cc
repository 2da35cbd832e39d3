#include "stream/publish/maintenance.h"

#include <utility>

#include "base/text.h"
#include "stream/maintain/prune.h"

namespace weightpulse {

std::shared_ptr<Task> Maintenance::task() const {
  const std::scoped_lock lock(mutex_);
  return task_;
}

bool Maintenance::is_idle(Seconds timeout) const {
  const std::shared_ptr<Task> running = task();
  return !running || running->wait(timeout);
}

std::string Maintenance::last_cause() const {
  const std::scoped_lock lock(mutex_);
  return last_cause_;
}

void Maintenance::report(Committer* committer, std::string_view cause) {
  std::unique_lock lock(mutex_);
  last_cause_ = cause;
  lock.unlock();
  if (committer != nullptr) committer->note_maintenance_ended(false);
  context_.warn(concat("an anchor or prune failed, and will be tried again: ", cause));
}

void Maintenance::start(Committer* committer, const std::shared_ptr<Job>& anchor) {
  if (committer != nullptr && anchor && !anchor->is_deferred())
    committer->note_anchor(anchor->draft());
  if (committer != nullptr) committer->note_maintenance_started(anchor != nullptr);
  auto work = [this, committer, job = anchor,
               head = committer != nullptr ? committer->head() : std::nullopt] {
    try {
      if (job) job->store_parts();
      if (job && !head) job->leave_size_to_rank_0();
      if (!head) return;
      if (job) committer->note_anchor(job->draft());
      const uint64_t sequence = head->version.sequence;
      if (job) {
        add_link(context_, *head, job->draft().send(context_.store(), 0, sequence, sequence));
        committer->note_anchor_stored();
      }
      if (head->retention.versions != kKeepAll && sequence != 1)
        prune_stream(context_, *head, head->retention, false);
      if (job) committer->note_maintenance_ended(true);
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& error) {
      report(committer, error.what());
    } catch (const std::exception& error) {
      // On the caller's thread, this exception may be the caller's own way of interrupting.
      if (!background_) throw;
      report(committer, error.what());
    }
  };
  if (!background_) {
    work();
    return;
  }
  auto task = std::make_shared<Task>([this, committer, work = std::move(work)] {
    try {
      const Priority::Behind behind(&steps_);
      work();
    } catch (...) {
      if (committer != nullptr) committer->note_maintenance_ended(false);
      const std::scoped_lock lock(mutex_);
      unreported_ = std::current_exception();
    }
  });
  const std::scoped_lock lock(mutex_);
  anchor_ = anchor;
  task_.swap(task);
}

void Maintenance::note_others_ended() const {
  const std::scoped_lock lock(mutex_);
  if (const std::shared_ptr<Job> anchor = anchor_.lock()) anchor->note_others_ended();
}

void Maintenance::throw_unreported() {
  const std::scoped_lock lock(mutex_);
  if (unreported_) std::rethrow_exception(std::exchange(unreported_, nullptr));
}

}  // namespace weightpulse
