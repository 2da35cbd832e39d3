#pragma once

#include <memory>
#include <mutex>

#include "base/path_lock.h"

namespace weightpulse {

/// The disk space of a relay's cache: one sparse file, with a slot for each chunk. A chunk keeps
/// its slot for as long as anybody holds it. Threads may share this, and it must outlive its
/// chunks.
class SlotFile {
 public:
  /// A key, and the number of a chunk of it.
  using Name = std::pair<std::string, uint64_t>;
  using Chunk = std::shared_ptr<const Blob>;

  /// With no `file_name`, the file has none, and so goes when the process does, however that ends.
  /// Throws Conflict if another relay has the named one.
  SlotFile(const fs::path& folder, const std::string& file_name);

  /// What an earlier relay left, oldest first. Called once, before `add`.
  std::vector<std::pair<Name, Chunk>> recover();
  /// Throws IoError.
  Chunk add(const Name& name, ByteView bytes);
  /// From now on, a chunk that is let go stays in the file.
  void freeze();

 private:
  class Slot;

  File file_;
  std::unique_ptr<PathLock> lock_;
  std::mutex mutex_;
  std::vector<uint64_t> free_;
  uint64_t slots_ = 0;
  uint64_t serial_ = 0;
  bool is_frozen_ = false;
};

}  // namespace weightpulse
