#pragma once

#include <weightpulse/execution.h>

#include <cstddef>
#include <functional>
#include <mutex>

namespace weightpulse {

/// The threads worth starting for `bytes` of work.
unsigned threads_for(const Execution& execution, uint64_t bytes);

/// Calls `task(index, worker)` for each index below `count`, handing them out in rising order.
/// `worker` is below `threads` and belongs to one thread. The first exception stops the rest and
/// is rethrown. Threads last for one call, so a fork between calls is safe.
void parallel_for(size_t count, unsigned threads,
                  const std::function<void(size_t index, unsigned worker)>& task);

/// Adds up one stage's progress from many threads.
class Meter {
 public:
  Meter(Progress progress, std::string_view stage, uint64_t total)
      : progress_(std::move(progress)), stage_(stage), total_(total) {}

  void add(uint64_t bytes) {
    if (!progress_) return;
    const std::scoped_lock lock(mutex_);
    progress_(stage_, done_ += bytes, total_);
  }

 private:
  Progress progress_;
  std::string_view stage_;
  uint64_t total_;
  uint64_t done_ = 0;
  std::mutex mutex_;
};

}  // namespace weightpulse
