#pragma once

#include <deque>

#include "base/task.h"
#include "stream/publish/job.h"

namespace weightpulse {

/// One rank's steps between `publish` and their commit: at most one uploading, and one waiting.
///
/// The snapshot advances to a step when the step starts to upload. The snapshot therefore holds the
/// version that the waiting step builds on, so a newer step can replace the waiting step by an
/// ordinary diff.
class UploadQueue {
 public:
  enum class State : uint8_t {
    kIdle,        ///< `push` leads to kStarting.
    kStarting,    ///< A step waits for its coding, a Hold, or the commit of the step before it.
    kAdvancing,   ///< The snapshot is being edited.
    kUploading,   ///< Leads to kIdle or kStarting, or to kHalted on a failure.
    kCancelling,  ///< Leads to kHalted once the uploader has stopped.
    kHalted,      ///< `reset` leads to kIdle.
  };
  struct Status {
    State state = State::kIdle;
    bool has_waiting = false;
    Version committed;  ///< The newest commit that this rank knows of.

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
  /// While a Hold lives, no step starts, so the snapshot and the waiting step stay as they are.
  using Hold = std::unique_ptr<UploadQueue, Release>;

  /// With no `background`, `push` does the upload itself.
  UploadQueue(Actions actions, bool background)
      : actions_(std::move(actions)), background_(background) {}

  Status status() const;
  /// How many steps were pushed and are not yet confirmed, including steps that were replaced.
  uint64_t backlog() const;
  /// Waits up to `timeout` for a status that `ready` accepts, and then holds the queue.
  Hold hold(const std::function<bool(const Status&)>& ready, Seconds timeout);
  /// Queues `job`, replacing any waiting step.
  void push(std::shared_ptr<Job> job, Hold hold);

  /// Drops the steps up to `committed`, which will never have to be undone.
  void confirm(const Version& committed);
  /// See Job::note_others_ended.
  void note_others_ended();
  void cancel();
  /// Call once halted. Undoes each unconfirmed step, by applying its edits to the snapshot a second
  /// time. Returns what this rank's upload threw, if anything.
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
  /// For each unconfirmed version, how many steps were pushed for it.
  std::map<uint64_t, uint64_t> steps_in_;
  std::exception_ptr failure_;
  std::optional<Task> uploader_;
};

}  // namespace weightpulse
