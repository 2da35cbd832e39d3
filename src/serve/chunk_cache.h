#pragma once

#include <weightpulse/server.h>

#include <list>
#include <map>

#include "base/task.h"
#include "serve/metrics.h"
#include "serve/slot_file.h"
#include "store/monitor.h"

namespace weightpulse {

/// A relay's disk cache of chunks, least recently used first out. However many threads ask for a
/// chunk, it is fetched once, and they share the answer, even if that is "not found".
class ChunkCache {
 public:
  using Chunk = SlotFile::Chunk;

  ChunkCache(MonitoredStore& upstream, const ServerOptions& options, Metrics& metrics);
  ChunkCache(const ChunkCache&) = delete;
  ChunkCache& operator=(const ChunkCache&) = delete;
  ~ChunkCache();

  /// Null if there is no such key. A copy that was fetched before `not_before` is fetched again,
  /// past any cache. While the upstream is away, any copy will do, and with none this throws
  /// Unavailable.
  Chunk get(const std::string& key, uint64_t chunk, Clock::time_point not_before);

  /// The head is watched elsewhere, and is only stored here for the next relay.
  void keep_head(const std::optional<Bytes>& head);
  std::optional<Bytes> kept_head();

 private:
  using Name = SlotFile::Name;
  struct Entry {
    Name name;
    Chunk chunk;  ///< Null for "not found".
    Clock::time_point fetched;
  };
  /// One read of the upstream. It has a thread of its own, so that those who wait can leave.
  struct Flight {
    Clock::time_point started = Clock::now();
    std::condition_variable landed;
    bool has_landed = false;
    Chunk chunk;
    std::exception_ptr failure;
  };

  // These are called with the mutex held.
  const Entry* find(const Name& name);
  std::shared_ptr<Flight> start_flight(const Name& name, bool past_caches);
  void prefetch_for(const std::string& key);
  void insert(Entry entry);
  void evict(const Name& name);

  void fly(const Name& name, bool past_caches, Flight& flight);
  Chunk store_chunk(const Name& name, Bytes bytes);
  bool is_away() { return upstream_.time_away() >= MonitoredStore::kBriefOutage; }

  MonitoredStore& upstream_;
  const uint64_t capacity_;
  Metrics& metrics_;
  SlotFile file_;
  std::mutex mutex_;
  std::map<Name, Entry> changing_;  ///< The head and the catalog, which are never evicted.
  std::list<Entry> by_use_;
  std::map<Name, std::list<Entry>::iterator> by_name_;
  std::map<Name, std::shared_ptr<Flight>> flights_;
  std::list<Task> tasks_;
};

}  // namespace weightpulse
