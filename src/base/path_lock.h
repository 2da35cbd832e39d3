#pragma once

#include <memory>

#include "base/file.h"

namespace weightpulse {

/// An exclusive lock on a file or folder, among processes. A forked child does not inherit the
/// lock. On a file system without locks, taking the lock always succeeds.
class PathLock {
 public:
  /// Waits for the lock, unless this thread already holds it.
  static std::unique_ptr<PathLock> take(const fs::path& path);
  /// Null if the lock is already held.
  static std::unique_ptr<PathLock> try_take(const fs::path& path);
  /// Takes a shared lock, which keeps exclusive holders out. Null if an exclusive lock is held.
  static std::unique_ptr<PathLock> share(const fs::path& path);

  explicit PathLock(const fs::path& path);
  PathLock(const PathLock&) = delete;
  PathLock& operator=(const PathLock&) = delete;
  ~PathLock();

 private:
  bool try_lock(int kind) const;

  int descriptor_;
};

}  // namespace weightpulse
