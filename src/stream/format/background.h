#pragma once

#include <memory>
#include <optional>

#include "base/task.h"

namespace weightpulse {

/// Thrown by an InterruptScope to stop waiting for a store, while the download itself goes on.
struct GaveUp : std::exception {};

/// Runs one reader's downloads on a thread of their own, so that the caller can give up on a store
/// that is unavailable while the downloads go on.
class Background {
 public:
  /// Turns the thread on or off. While it is off, steps run on the caller's thread.
  void turn(bool on) { is_on_ = on; }

  /// Returns the result of `step`. If the wait is interrupted, `step` is left running, so it must
  /// own what it uses. `step` is then cancelled, unless the interrupt was GaveUp. `meanwhile`, if
  /// given, runs on the caller's thread as the first part of the wait.
  template <typename Step>
  std::invoke_result_t<Step> run(Step step, const std::function<void()>& meanwhile = {}) {
    if (!is_on_ && !meanwhile) return step();
    const auto result = std::make_shared<std::optional<std::invoke_result_t<Step>>>();
    run_task([result, step = std::move(step)] { result->emplace(step()); }, meanwhile);
    return std::move(**result);
  }

  /// Waits for any step that `run` left running, and ignores its result.
  void finish();
  /// Stops any step that `run` left running.
  void stop();

 private:
  void run_task(std::function<void()> step, const std::function<void()>& meanwhile);
  std::shared_ptr<Task> replace(std::shared_ptr<Task>& slot, std::shared_ptr<Task> task);

  bool is_on_ = false;
  BriefMutex mutex_;
  std::shared_ptr<Task> left_;
  std::shared_ptr<Task> last_;  ///< The task of the last step, whose thread may take the next.
};

}  // namespace weightpulse
