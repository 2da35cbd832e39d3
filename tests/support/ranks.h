#pragma once

#include <atomic>
#include <barrier>
#include <thread>

#include "support/model.h"

namespace weightpulse::test {

/// Ranks as threads.
class ThreadRanks {
 public:
  explicit ThreadRanks(unsigned size) : barrier_(size), slots_(size) {}

  Ranks ranks_of(unsigned rank) {
    return {rank, [this, rank](ByteView own) { return gather(rank, own); }};
  }

  /// Each rank's error.
  std::vector<std::string> on_each(const std::function<void(unsigned)>& body) {
    std::vector<std::string> errors(slots_.size());
    std::vector<std::thread> threads;
    threads.reserve(errors.size());
    for (unsigned rank = 0; rank < errors.size(); ++rank)
      threads.emplace_back([&, rank] {
        try {
          errors[rank] = error_of([&] { body(rank); });
        } catch (...) {
          errors[rank] = "not an Error";
        }
      });
    for (std::thread& thread : threads) thread.join();
    return errors;
  }

  std::atomic<uint64_t> gathers = 0;  ///< That all the ranks have completed.

 private:
  std::vector<Bytes> gather(unsigned rank, ByteView own) {
    slots_[rank].assign(own.begin(), own.end());
    barrier_.arrive_and_wait();
    std::vector<Bytes> all = slots_;
    barrier_.arrive_and_wait();
    if (rank == 0) ++gathers;
    return all;
  }

  std::barrier<> barrier_;
  std::vector<Bytes> slots_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
inline const auto kAllFine = testing::Each("no error");

}  // namespace weightpulse::test
