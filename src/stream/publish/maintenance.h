#pragma once

#include "base/task.h"
#include "stream/publish/committer.h"
#include "stream/publish/job.h"

namespace weightpulse {

/// Stores the anchors that keep joining cheap, and prunes. It runs beside the patches, which would
/// otherwise wait for it. Versions stand without it, so its failures are warnings.
/// Threads may share it.
class Maintenance {
 public:
  Maintenance(const StreamContext& context, bool background)
      : context_(context), background_(background) {}

  /// Whether nothing is running, by the end of `timeout`.
  bool is_idle(Seconds timeout = Seconds(0)) const;
  /// Starts on the head of `committer`, which only rank 0 has. `anchor` may be null.
  void start(Committer* committer, const std::shared_ptr<Job>& anchor);
  void report(Committer* committer, std::string_view cause) const;
  /// See Job::note_others_ended.
  void note_others_ended() const;
  /// Throws, once, a failure in the background that could not be given as a warning.
  void throw_unreported();

 private:
  std::shared_ptr<Task> task() const;

  const StreamContext& context_;
  const bool background_;
  mutable std::mutex mutex_;
  std::exception_ptr unreported_;
  std::weak_ptr<Job> anchor_;
  std::shared_ptr<Task> task_;
};

}  // namespace weightpulse
