#pragma once

#include <map>

#include "base/path_lock.h"
#include "base/spool.h"
#include "stream/format/record.h"

namespace weightpulse {

/// Holds objects while they are downloaded, so that a later try finds the chunks that arrived.
/// Nothing in the area is trusted: a chunk's mark only says that the chunk is worth checking.
///
/// For each object the area holds the key, the size, a mark for each chunk, and the plain bytes.
class DownloadArea {
 public:
  struct Place {
    std::shared_ptr<Spool> spool;
    uint64_t marks = 0;
    uint64_t bytes = 0;

    bool is_marked(uint64_t chunk) const;
    void mark(uint64_t chunk) const;
  };

  /// With a `folder`, a download of more than one chunk goes to a file there, which outlives the
  /// process. An area that finds the file in use by another works without it.
  explicit DownloadArea(fs::path folder = {}) : folder_(std::move(folder)) {}

  /// From now on, anything but a small download waits in a file, even if there is no `folder`.
  void spare_memory() { memory_limit_ = Spool::kMemoryLimit / 16; }
  /// About how much of each object has come, by key.
  std::map<std::string, uint64_t> progress();
  /// Call before downloading `route`. Clears the area if the route has a new anchor, or if objects
  /// that are not on the route take more than `spare` bytes.
  void make_room(std::span<const StoredLink> route, uint64_t spare);
  /// Must not be called while other threads use a Place.
  Place place_of(const ObjectRef& object);
  /// Forgets every object, and deletes the file. Existing Places stay valid.
  void clear();

 private:
  struct Entry {
    uint64_t size;
    uint64_t marks;
  };
  fs::path path() const { return folder_ / ".weightpulse.download"; }
  void open_file();

  const fs::path folder_;
  uint64_t memory_limit_ = Spool::kMemoryLimit;
  std::unique_ptr<PathLock> lock_;  ///< Set while the file is ours.
  std::shared_ptr<Spool> spool_;
  std::map<std::string, Entry> entries_;
};

}  // namespace weightpulse
