#include "base/path_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>

#include "base/clock.h"
#include "base/interrupt.h"

namespace weightpulse {
namespace {

/// Every descriptor that may hold a lock. A fork copies descriptors, and a lock lasts while any
/// copy is open, so the child closes its copies.
struct Descriptors {
  struct Holder {
    const PathLock* lock;
    dev_t device;
    ino_t inode;
    std::thread::id thread;
    bool is_like(const Holder& other) const {
      return lock != other.lock && device == other.device && inode == other.inode &&
             thread == other.thread;
    }
  };
  BriefMutex mutex;
  std::map<int, Holder> open;
};

Descriptors& descriptors() {
  static Descriptors* const all = [] {
    ::pthread_atfork(nullptr, nullptr, [] {
      for (const auto& [descriptor, holder] : descriptors().open) ::close(descriptor);
      descriptors().open.clear();
    });
    return new Descriptors();
  }();
  return *all;
}

bool is_held_by_this_thread(int descriptor) {
  const std::scoped_lock lock(descriptors().mutex);
  const Descriptors::Holder& own = descriptors().open.at(descriptor);
  return std::ranges::any_of(descriptors().open,
                             [&](const auto& other) { return own.is_like(other.second); });
}

}  // namespace

PathLock::PathLock(const fs::path& path) {
  const std::scoped_lock lock(descriptors().mutex);
  // NFS locks a file only if it is open for writing.
  descriptor_ = ::open(path.c_str(), (is_folder(path) ? O_RDONLY : O_RDWR) | O_CLOEXEC);
  if (descriptor_ < 0) throw_errno("lock", path);
  struct stat status = {};
  ::fstat(descriptor_, &status);
  descriptors().open[descriptor_] = {this, status.st_dev, status.st_ino,
                                     std::this_thread::get_id()};
}

PathLock::~PathLock() {
  const std::scoped_lock lock(descriptors().mutex);
  const auto found = descriptors().open.find(descriptor_);
  if (found == descriptors().open.end() || found->second.lock != this) return;
  descriptors().open.erase(found);
  ::close(descriptor_);
}

bool PathLock::try_lock(int kind) const {
  return ::flock(descriptor_, kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

std::unique_ptr<PathLock> PathLock::take(const fs::path& path) {
  auto lock = std::make_unique<PathLock>(path);
  while (!lock->try_lock(LOCK_EX) && !is_held_by_this_thread(lock->descriptor_))
    pause_for(kInterruptPeriod);
  return lock;
}

std::unique_ptr<PathLock> PathLock::try_take(const fs::path& path) {
  auto lock = std::make_unique<PathLock>(path);
  return lock->try_lock(LOCK_EX) ? std::move(lock) : nullptr;
}

std::unique_ptr<PathLock> PathLock::share(const fs::path& path) {
  auto lock = std::make_unique<PathLock>(path);
  return lock->try_lock(LOCK_SH) ? std::move(lock) : nullptr;
}

}  // namespace weightpulse
