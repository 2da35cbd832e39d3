#pragma once

#include "serve/chunk_cache.h"
#include "store/monitor.h"

namespace weightpulse {

/// Watches the head of a store once on behalf of any number of subscribers.
class HeadWatcher {
 public:
  struct Head {
    std::optional<Bytes> bytes;
    std::string tag;  ///< Its ETag; empty if there is no head.
  };

  /// `cache` is null for a local store.
  HeadWatcher(MonitoredStore& store, ChunkCache* cache, Metrics& metrics);
  HeadWatcher(const HeadWatcher&) = delete;
  HeadWatcher& operator=(const HeadWatcher&) = delete;
  ~HeadWatcher() { stop(); }

  /// The head, once its tag is not `known` or `timeout` has passed. While the store is unavailable,
  /// that is the last one seen; if it has never answered, this throws StoreError.
  Head wait(const std::string& known, Seconds timeout);
  /// The last one seen, at once.
  std::optional<Bytes> last();
  bool is_store_up();
  /// Also ends every wait.
  void stop();

 private:
  void watch();
  void publish(std::optional<Bytes> bytes);
  void read_local();

  MonitoredStore& store_;
  ChunkCache* cache_;
  Metrics& metrics_;
  std::atomic<bool> has_answered_ = false;
  std::mutex reading_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Head> head_;
  bool stopped_ = false;
  Task task_;
};

}  // namespace weightpulse
