#pragma once

#include <deque>

#include "base/task.h"
#include "stream/publish/job.h"

namespace weightpulse {

/// One rank's steps between `publish` and their commit: at most one uploading, and one waiting.
///
/// The snapshot advances to a step when that starts to upload. It therefore holds the version that
/// the waiting step builds on, and a newer step can replace the waiting one by the very same diff.
class UploadQueue {
 public:
  enum class State : uint8_t {
    kIdle,        ///< To kStarting, by `push`.
    kStarting,    ///< A step waits for its coding, a Hold, or the commit of the step before it.
    kAdvancing,   ///< The snapshot is being edited.
    kUploading,   ///< To kIdle or kStarting; or by a failure, to kHalted.
    kCancelling,  ///< To kHalted.
    kHalted,      ///< To kIdle, by `reset`.
  };
  struct Status {
    State state = State::kIdle;
    bool has_waiting = false;
    Version committed;  ///< The newest that this rank knows of.

    bool is_busy() const { return state != State::kIdle && state != State::kHalted; }
    bool is_stopped() const { return state == State::kCancelling || state == State::kHalted; }
  };
  struct Actions {
    std::function<uint64_t()> read_head;  ///< The store's newest sequence number.
    std::function<void(Job&)> advance;
    std::function<void(Job&)> upload;
  };
  struct Release {
    void operator()(UploadQueue* queue) const;
  };
  /// While one lives, no step starts, so the snapshot and the waiting step stay as they are.
  using Hold = std::unique_ptr<UploadQueue, Release>;

  /// With no `background`, `push` does the upload itself.
  UploadQueue(Actions actions, bool background)
      : actions_(std::move(actions)), background_(background) {}

  Status status() const;
  /// The steps that were pushed and are not confirmed, those that were replaced included.
  uint64_t backlog() const;
  /// Waits up to `timeout` for a status that `ready` accepts, and then holds the queue.
  Hold hold(const std::function<bool(const Status&)>& ready, Seconds timeout);
  /// Takes the place of any waiting step.
  void push(std::shared_ptr<Job> job, Hold hold);

  /// Drops the steps up to `committed`, which will never have to be undone.
  void confirm(const Version& committed);
  /// See Job::note_others_ended.
  void note_others_ended();
  void cancel();
  /// Once halted: advances the snapshot again by each unconfirmed step, which undoes it. Returns
  /// what this rank's upload threw, if anything.
  std::exception_ptr reset();

 private:
  void drain();
  std::shared_ptr<Job> start_next();
  void enter(State state);
  void halt(std::exception_ptr failure);

  const Actions actions_;
  const bool background_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Status status_;
  bool is_held_ = false;
  std::shared_ptr<Job> waiting_;
  std::deque<std::shared_ptr<Job>> started_;
  std::map<uint64_t, uint64_t> steps_in_;  ///< Each version that is not confirmed.
  std::exception_ptr failure_;
  std::optional<Task> uploader_;
};

}  // namespace weightpulse
