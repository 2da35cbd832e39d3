#pragma once

#include <memory>

#include "base/file.h"

namespace weightpulse {

/// Whether `path` is a writable file that is not a symbolic link and has no other hard link, so
/// that writing to it changes no other path.
bool is_sole_name(const fs::path& path);

/// A non-empty file, mapped for reading and writing. The file must not shrink while mapped.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  MutableByteView bytes() const { return {data_.get(), size_}; }

 private:
  size_t size_;
  std::shared_ptr<uint8_t> data_;
};

}  // namespace weightpulse
