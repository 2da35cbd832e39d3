#pragma once

#include "serve/chunk_cache.h"
#include "store/monitor.h"

namespace weightpulse {

/// Watches the head of a store once on behalf of any number of subscribers.
class HeadWatcher {
 public:
  struct Head {
    std::optional<Bytes> bytes;
    std::string tag;  ///< The head's ETag; empty if there is no head.
  };

  /// `cache` is null for a local store.
  HeadWatcher(MonitoredStore& store, ChunkCache* cache, Metrics& metrics);
  HeadWatcher(const HeadWatcher&) = delete;
  HeadWatcher& operator=(const HeadWatcher&) = delete;
  ~HeadWatcher() { stop(); }

  /// Returns the head once its ETag differs from `known`, or after `timeout`. While the store is
  /// unavailable, returns the last head seen. Throws StoreError if the store has never answered.
  Head wait(const std::string& known, Seconds timeout);
  /// Returns the last head seen, without waiting for a remote store.
  std::optional<Bytes> last();
  bool is_store_up();
  /// Stops watching, and makes every call to `wait` return.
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
