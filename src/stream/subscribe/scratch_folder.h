#pragma once

#include <sys/types.h>

#include "base/path_lock.h"

namespace weightpulse {

/// A private folder that the processes of one host share by its name. The last of them removes it.
/// If one is killed, a watching process does. If that is killed too, the next `find_room` does.
class ScratchFolder {
 public:
  /// Removes the folders that no process holds, and returns the first of /dev/shm and the folder
  /// for temporary files that has `room` bytes free. Throws IoError if neither has.
  static fs::path find_room(uint64_t room);

  /// `name` must be random, since anybody may write to `parent`.
  ScratchFolder(const fs::path& parent, const std::string& name);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const fs::path& path() const { return path_; }

 private:
  void start_watcher();

  fs::path path_;
  pid_t owner_;
  pid_t watcher_ = 0;
  int to_watcher_ = -1;  ///< The watcher waits for the end of this pipe.
  std::unique_ptr<PathLock> lease_;
};

}  // namespace weightpulse
