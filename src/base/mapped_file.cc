#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace weightpulse {

bool is_sole_name(const fs::path& path) {
  struct stat status = {};
  return ::lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink == 1 &&
         ::access(path.c_str(), W_OK) == 0;
}

MappedFile::MappedFile(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) throw_errno("open", path);
  size_ = ::lseek(descriptor, 0, SEEK_END);
  void* data = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  ::close(descriptor);
  if (data == MAP_FAILED) throw_errno("map", path);
  data_ = {static_cast<uint8_t*>(data), [size = size_](uint8_t* start) { ::munmap(start, size); }};
}

}  // namespace weightpulse
