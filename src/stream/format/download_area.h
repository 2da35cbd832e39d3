#pragma once

#include <map>

#include "base/path_lock.h"
#include "base/spool.h"
#include "stream/format/record.h"

namespace weightpulse {

/// Where objects lie while they are downloaded, so that a later try finds the chunks that came.
/// Nothing in it is trusted: a chunk's mark only says that it is worth checking.
///
/// For each object it holds the key, the size, a mark for each chunk, and then the plain bytes.
class DownloadArea {
 public:
  struct Place {
    std::shared_ptr<Spool> spool;
    uint64_t marks = 0;
    uint64_t bytes = 0;

    bool is_marked(uint64_t chunk) const;
    void mark(uint64_t chunk) const;
  };

  /// With a `folder`, anything more than one chunk goes to a file there, which outlives the
  /// process. Whoever finds that file in use does without it.
  explicit DownloadArea(fs::path folder = {}) : folder_(std::move(folder)) {}

  /// From now on, anything but a small download waits in a file, even if there is no `folder`.
  void spare_memory() { memory_limit_ = Spool::kMemoryLimit / 16; }
  /// About how much of each object has come, by key.
  std::map<std::string, uint64_t> progress();
  /// Comes before the download of `route`. What else is here goes if the route has a new anchor,
  /// or once it passes `spare` bytes.
  void make_room(std::span<const StoredLink> route, uint64_t spare);
  /// Not while other threads use a Place.
  Place place_of(const ObjectRef& object);
  /// Keeps nothing more. Places stay valid.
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
