#pragma once

#include <memory>

#include "base/file.h"

namespace weightpulse {

/// An exclusive lock on a file or folder, among processes. A forked child does not inherit it.
/// On a file system without locks it keeps nobody out.
class PathLock {
 public:
  /// Waits for any other holder, unless that is this very thread.
  static std::unique_ptr<PathLock> take(const fs::path& path);
  /// Null if somebody holds it.
  static std::unique_ptr<PathLock> try_take(const fs::path& path);
  /// A lock that any number may hold, and that keeps the others out. Null if one of those is held.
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
