#pragma once

#include <map>

#include "base/file.h"
#include "tensor/schema.h"

namespace weightpulse {

using Metadata = std::map<std::string, std::string>;

/// Where a tensor lies in a file.
struct FilePlace {
  struct Extent {
    uint64_t at;      ///< In the tensor.
    uint64_t offset;  ///< In the file.
    uint64_t size;
    bool operator==(const Extent&) const = default;
  };
  /// Gets an offset in the file, and the bytes that lie there as a stretch of those asked for.
  using Visit = std::function<void(uint64_t offset, size_t skip, size_t size)>;

  uint64_t offset = 0;
  /// If set, it lies in these instead, which rise. The rest of it is zeros.
  std::optional<std::vector<Extent>> extents = {};

  void for_each_stretch(uint64_t at, size_t size, const Visit& visit) const;
  void read(const Blob& file, uint64_t at, MutableByteView out) const;
  /// Throws CorruptData if `bytes` are not zeros where the file has no place for them.
  void check_fits(uint64_t at, ByteView bytes) const;
  bool operator==(const FilePlace&) const = default;
};

/// The start of a weights file, and where it puts each tensor.
struct FileHeader {
  Bytes raw;  ///< What comes before all tensors, exactly as stored.
  Schema tensors;
  std::vector<FilePlace> places;
  Metadata metadata = {};
  /// The file's own name for the type of each tensor that has no dtype of ours.
  std::map<std::string, std::string_view> types = {};
  /// Whether the file is marked as being written in place. `raw` is without the mark.
  bool is_unfinished = false;

  /// For safetensors.
  uint64_t file_size() const { return raw.size() + untied_bytes(tensors, no_ties(tensors.size())); }
};

/// Says what a file that begins with `start` is, if people mistake that for a file of this
/// `format`.
void refuse_lookalikes(std::string_view start, const std::string& label, std::string_view format);

}  // namespace weightpulse
