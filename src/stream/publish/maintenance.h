#pragma once

#include "base/priority.h"
#include "base/task.h"
#include "stream/publish/committer.h"
#include "stream/publish/job.h"

namespace weightpulse {

/// Stores the anchors that keep joining cheap, and prunes. Maintenance runs behind the steps, which
/// would otherwise wait for it. Versions are valid without maintenance, so its failures are only
/// warnings. Threads may share this object.
class Maintenance {
 public:
  Maintenance(const StreamContext& context, Priority& steps, bool background)
      : context_(context), steps_(steps), background_(background) {}

  /// Waits up to `timeout` for running maintenance to end, and returns whether none is running.
  bool is_idle(Seconds timeout = Seconds(0)) const;
  /// Starts maintenance for the head of `committer`, which is null except on rank 0. `anchor` may
  /// be null.
  void start(Committer* committer, const std::shared_ptr<Job>& anchor);
  void report(Committer* committer, std::string_view cause);
  /// The cause of the last failure that was reported.
  std::string last_cause() const;
  /// See Job::note_others_ended.
  void note_others_ended() const;
  /// Throws, once, a failure in the background that could not be given as a warning.
  void throw_unreported();

 private:
  std::shared_ptr<Task> task() const;

  const StreamContext& context_;
  Priority& steps_;
  const bool background_;
  mutable std::mutex mutex_;
  std::exception_ptr unreported_;
  std::string last_cause_;
  std::weak_ptr<Job> anchor_;
  std::shared_ptr<Task> task_;
};

}  // namespace weightpulse
