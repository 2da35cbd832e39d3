#pragma once

#include <weightpulse/store.h>

#include <condition_variable>
#include <list>
#include <map>
#include <set>

#include "base/file.h"
#include "base/interrupt.h"
#include "serve/metrics.h"

namespace weightpulse {

/// A relay's disk cache of chunks, least recently used first out. However many threads ask for a
/// chunk, one fetches it and the rest wait.
class ChunkCache {
 public:
  ChunkCache(Store& upstream, const fs::path& parent, uint64_t capacity, Metrics& metrics);
  ChunkCache(const ChunkCache&) = delete;
  ChunkCache& operator=(const ChunkCache&) = delete;
  ~ChunkCache();

  /// As Store::get. A copy that was fetched before `not_before` is fetched again, past any cache.
  std::optional<Bytes> get(const std::string& key, uint64_t offset, uint64_t length,
                           Clock::time_point not_before);

 private:
  using Name = std::pair<std::string, uint64_t>;
  struct Entry {
    Name name;
    fs::path path;
    uint64_t size;
    Clock::time_point fetched;
  };

  std::optional<Bytes> get_in_chunk(const Name& name, const ReadOptions& range,
                                    Clock::time_point not_before);
  void keep(const Name& name, ByteView chunk, Clock::time_point fetched);
  void evict(std::list<Entry>::iterator entry);

  Store& upstream_;
  fs::path folder_;
  uint64_t capacity_;
  Metrics& metrics_;
  std::atomic<uint64_t> next_file_ = 0;
  std::mutex mutex_;
  std::condition_variable fetched_;
  std::set<Name> fetching_;
  std::list<Entry> by_use_;
  std::map<Name, std::list<Entry>::iterator> by_name_;
};

}  // namespace weightpulse
