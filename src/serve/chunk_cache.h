#pragma once

#include <weightpulse/server.h>

#include <list>
#include <map>

#include "base/clock.h"
#include "base/task.h"
#include "serve/metrics.h"
#include "serve/slot_file.h"

namespace weightpulse {

/// A relay's disk cache, which evicts the least recently used chunk first. However many threads ask
/// for a chunk, it is fetched once and they share the answer, even a "not found".
///
/// An object's key holds its hash, so a cached object is good for ever. A record's number is used
/// again after the store is rolled back or replaced, so a cached record is good only while each
/// head follows from the head before. A tag may move at any time, and is never cached.
class ChunkCache {
 public:
  using Chunk = SlotFile::Chunk;
  struct Moment {
    uint64_t order = 0;  ///< Rises with each moment, whatever the clock does.
    double time = 0;
  };

  /// `is_unavailable` tells whether the upstream has been failing or silent for a while.
  ChunkCache(Store& upstream, std::function<bool()> is_unavailable, const ServerOptions& options,
             Metrics& metrics);
  ChunkCache(const ChunkCache&) = delete;
  ChunkCache& operator=(const ChunkCache&) = delete;
  ~ChunkCache();

  Moment now() { return {++moments_, wall_time()}; }

  /// Returns a chunk, or null if there is no such key. With `afresh`, a copy that was fetched
  /// before the moment `asked` is fetched again, past any cache. While the upstream is unavailable,
  /// the cached copy is served anyway, unless it is wanted afresh and the store may have been
  /// rolled back or replaced since. With no usable copy, this throws Unavailable.
  Chunk get(const std::string& key, uint64_t chunk, Moment asked, bool afresh);

  /// The cache never fetches the head. HeadWatcher passes each head here before any worker sees it.
  void keep_head(const std::optional<Bytes>& head);
  /// The last head given to `keep_head`, or else the head that an earlier relay left in the cache.
  std::optional<Bytes> kept_head();

 private:
  using Name = SlotFile::Name;
  struct Entry {
    Name name;
    Chunk chunk;  ///< Null for "not found".
    Moment fetched;
  };
  /// One read of the upstream that is in flight. The read has its own thread, so that the requests
  /// which wait for it can give up.
  struct UpstreamRead {
    Moment started;
    std::condition_variable landed;
    bool has_ended = false;
    Chunk chunk;
    std::exception_ptr failure;
  };

  // The functions in this group are called with `mutex_` held.
  const Entry* find(const Name& name);
  /// Whether the store may have been rolled back or replaced since a copy of `key` was fetched.
  bool is_in_doubt(const std::string& key, Moment fetched) const;
  std::shared_ptr<UpstreamRead> start_read(const Name& name, bool past_caches);
  void prefetch_for(const std::string& key);
  void insert(Entry entry);
  void evict(const Name& name);

  void read_upstream(const Name& name, bool past_caches, UpstreamRead& upstream_read);
  Chunk store_chunk(const Name& name, Bytes bytes);

  Store& upstream_;
  const std::function<bool()> is_unavailable_;
  const uint64_t capacity_;
  Metrics& metrics_;
  SlotFile file_;
  std::atomic<uint64_t> moments_ = 0;
  std::mutex mutex_;
  Moment history_began_ =
      now();  ///< When the last head arrived that did not follow from the head before it.
  std::map<Name, Entry>
      changing_;  ///< The head, the catalog and the list of tags, which are never evicted.
  std::list<Entry> by_use_;
  std::map<Name, std::list<Entry>::iterator> by_name_;
  std::map<Name, std::shared_ptr<UpstreamRead>> upstream_reads_;
  std::list<Task> tasks_;
};

}  // namespace weightpulse
