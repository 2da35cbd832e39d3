#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace weightpulse {

/// Counts the connections that are being served, up to a limit.
class Admission {
 public:
  explicit Admission(unsigned limit) : limit_(limit) {}

  /// While places are changing hands, it waits a moment for one. Otherwise it refuses at once.
  bool admit() {
    std::unique_lock lock(mutex_);
    const bool has_place = freed_.wait_for(lock, std::chrono::milliseconds(is_jammed_ ? 0 : 200),
                                           [&] { return count_ < limit_; });
    is_jammed_ = !has_place;
    if (has_place) ++count_;
    return has_place;
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    --count_;
    is_jammed_ = false;
    freed_.notify_one();
  }

  /// Whether an idle connection would soon keep another out.
  bool is_crowded() {
    const std::scoped_lock lock(mutex_);
    return count_ > limit_ - limit_ / 4 || count_ == limit_;
  }

 private:
  const unsigned limit_;
  std::mutex mutex_;
  std::condition_variable freed_;
  unsigned count_ = 0;
  bool is_jammed_ = false;
};

}  // namespace weightpulse
