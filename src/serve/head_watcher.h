#pragma once

#include <weightpulse/store.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "serve/metrics.h"

namespace weightpulse {

/// Watches the head of a store once on behalf of any number of subscribers.
class HeadWatcher {
 public:
  struct Head {
    std::optional<Bytes> bytes;
    std::string tag;  ///< Its ETag; empty if there is no head.
  };

  HeadWatcher(Store& store, Metrics& metrics, std::function<void(const std::string&)> warn);
  HeadWatcher(const HeadWatcher&) = delete;
  HeadWatcher& operator=(const HeadWatcher&) = delete;
  ~HeadWatcher() { stop(); }

  /// The head, once its tag is not `known` or `timeout` has passed. While the store is away, that
  /// is the last one seen; if it has never answered, this throws StoreError.
  Head wait(const std::string& known, Seconds timeout);
  bool healthy() const { return healthy_; }
  /// Also ends every wait.
  void stop();

 private:
  void watch(const std::stop_token& stop);
  void publish(std::optional<Bytes> bytes);
  void read_local();

  Store& store_;
  Metrics& metrics_;
  std::function<void(const std::string&)> warn_;
  std::atomic<bool> healthy_ = false;
  std::mutex reading_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Head> head_;
  bool stopped_ = false;
  std::jthread thread_;
};

}  // namespace weightpulse
