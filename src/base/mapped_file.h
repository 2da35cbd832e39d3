#pragma once

#include <memory>

#include "base/file.h"

namespace weightpulse {

/// Whether `path` is a writable file, and no link of either kind, so writing changes nothing else.
bool is_sole_name(const fs::path& path);

/// A file that is not empty, mapped for reading and writing. Nobody may shorten it meanwhile.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  MutableByteView bytes() const { return {data_.get(), size_}; }

 private:
  size_t size_;
  std::shared_ptr<uint8_t> data_;
};

}  // namespace weightpulse
