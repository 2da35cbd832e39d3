// Preloaded into a program, this makes every folder look like a mounted bucket: FUSE, with neither
// hard links nor nameless files.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>

// NOLINTBEGIN(modernize-avoid-variadic-functions)
extern "C" {

int linkat(int /*from_folder*/, const char* /*from*/, int /*to_folder*/, const char* /*to*/,
           int /*flags*/) noexcept {
  errno = ENOSYS;
  return -1;
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  if ((flags & O_TMPFILE) != O_TMPFILE)
    return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
  errno = EOPNOTSUPP;
  return -1;
}

int statfs(const char* /*path*/, struct statfs* system) noexcept {
  *system = {.f_type = FUSE_SUPER_MAGIC};
  return 0;
}

}  // extern "C"
// NOLINTEND(modernize-avoid-variadic-functions)
