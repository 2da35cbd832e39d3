#include "base/parallel.h"

#include <sched.h>
#include <weightpulse/error.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "base/priority.h"

namespace weightpulse {
namespace {

// Past this, threads add scratch memory and no speed: memory bandwidth is the limit.
constexpr unsigned kMaxDefaultThreads = 16;
constexpr uint64_t kMinBytesPerThread = 1 << 20;

unsigned usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1U, std::thread::hardware_concurrency());
}

/// The shared state of one parallel_for.
class Team {
 public:
  Team(size_t count, const std::function<void(size_t, unsigned)>& task)
      : count_(count), task_(task) {}

  void run(unsigned threads) {
    {
      std::vector<std::jthread> helpers;
      guarded([&] {
        helpers.reserve(threads);
        for (unsigned worker = 1; worker < threads; ++worker) {
          if (!try_start(helpers, worker)) break;
        }
        // The calling thread's task may be waiting for a task that has just failed on a helper.
        const InterruptScope scope([this, outer = interrupt_check()] {
          stop_if_failed();
          if (outer) outer();
        });
        work(0);
        std::unique_lock lock(mutex_);
        wait_until(finished_, lock, [&] { return done_ == helpers.size(); });
      });
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // A process at its thread limit still gets its work done, by fewer threads.
  bool try_start(std::vector<std::jthread>& helpers, unsigned worker) {
    try {
      helpers.emplace_back([this, worker] { help(worker); });
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  void stop_if_failed() const {
    if (failed_) throw Cancelled("another thread failed");
  }

  void help(unsigned worker) {
    guarded([&] {
      const InterruptScope scope([this] { stop_if_failed(); });
      const Priority::Behind behind(ahead_);
      work(worker);
    });
    const std::scoped_lock lock(mutex_);
    ++done_;
    finished_.notify_one();
  }

  void work(unsigned worker) {
    for (size_t index = next_++; index < count_ && !failed_; index = next_++) {
      check_interrupt();
      Priority::give_way();
      task_(index, worker);
    }
  }

  template <typename Body>
  void guarded(Body body) {
    try {
      body();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = std::current_exception();
      failed_ = true;
    }
  }

  Priority* const ahead_ = Priority::ahead();
  size_t count_;
  const std::function<void(size_t, unsigned)>& task_;
  std::atomic<size_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  std::condition_variable finished_;
  size_t done_ = 0;
  std::exception_ptr error_;
};

}  // namespace

unsigned threads_for(const Execution& execution, uint64_t bytes) {
  const unsigned wanted =
      execution.threads != 0 ? execution.threads : std::min(usable_cores(), kMaxDefaultThreads);
  return static_cast<unsigned>(std::clamp<uint64_t>(bytes / kMinBytesPerThread, 1, wanted));
}

void parallel_for(size_t count, unsigned threads,
                  const std::function<void(size_t, unsigned)>& task) {
  Team(count, task).run(static_cast<unsigned>(std::min<size_t>(threads, count)));
}

}  // namespace weightpulse
