#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

namespace weightpulse {

/// Counts the connections that are being served, up to a limit.
class Admission {
 public:
  explicit Admission(unsigned limit) : limit_(limit) {}

  /// Takes one of the limited places, which is freed when the result is destroyed. If all are
  /// taken, waits a moment and then returns null. After such a refusal, calls do not wait until a
  /// place has been freed.
  std::shared_ptr<void> admit() {
    std::unique_lock lock(mutex_);
    is_jammed_ = !freed_.wait_for(lock, std::chrono::milliseconds(is_jammed_ ? 0 : 200),
                                  [&] { return count_ < limit_; });
    if (is_jammed_) return nullptr;
    ++count_;
    return {this, std::mem_fn(&Admission::release)};
  }

  /// Whether the server is so nearly full that an idle connection would soon keep a new client out.
  bool is_crowded() {
    const std::scoped_lock lock(mutex_);
    return count_ > limit_ - limit_ / 4 || count_ == limit_;
  }

 private:
  void release() {
    const std::scoped_lock lock(mutex_);
    --count_;
    is_jammed_ = false;
    freed_.notify_one();
  }

  const unsigned limit_;
  std::mutex mutex_;
  std::condition_variable freed_;
  unsigned count_ = 0;
  bool is_jammed_ = false;
};

}  // namespace weightpulse
