#pragma once

#include <memory>
#include <mutex>

#include "base/path_lock.h"

namespace weightpulse {

/// The disk space of a relay's cache: one sparse file, with a slot for each chunk. A chunk keeps
/// its slot for as long as anybody holds the chunk. Threads may share a SlotFile, which must
/// outlive its chunks.
class SlotFile {
 public:
  /// A key, and the number of one chunk within that key's bytes.
  using Name = std::pair<std::string, uint64_t>;
  using Chunk = std::shared_ptr<const Blob>;

  /// With an empty `file_name`, the file is unnamed, and vanishes however the process ends. Throws
  /// Conflict if another relay is using the named file.
  SlotFile(const fs::path& folder, const std::string& file_name);

  /// Returns the chunks that an earlier relay left, oldest first. Call it once, before `add`.
  std::vector<std::pair<Name, Chunk>> recover();
  /// Throws IoError.
  Chunk add(const Name& name, ByteView bytes);
  /// From now on, releasing a chunk leaves its bytes in the file, for the next relay to recover.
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
