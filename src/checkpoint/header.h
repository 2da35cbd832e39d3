#pragma once

#include <map>

#include "base/file.h"
#include "tensor/schema.h"

namespace weightpulse {

using Metadata = std::map<std::string, std::string>;

/// Where a tensor lies in a file.
struct FilePlace {
  struct Extent {
    uint64_t at;      ///< The offset in the tensor.
    uint64_t offset;  ///< The offset in the file.
    uint64_t size;
    bool operator==(const Extent&) const = default;
  };
  /// Called for each stretch of a requested range: its `size` bytes lie at `offset` in the file,
  /// and start `skip` bytes into the range.
  using Visit = std::function<void(uint64_t offset, size_t skip, size_t size)>;

  uint64_t offset = 0;
  /// If set, the tensor lies in these extents, in rising order, instead of at `offset`. The
  /// tensor's bytes outside the extents are zeros.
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

  /// The size of the whole file. Valid only for safetensors.
  uint64_t file_size() const { return raw.size() + untied_bytes(tensors, no_ties(tensors.size())); }
};

/// Throws UnsupportedFormat, naming the real format, if `start` begins a kind of file that people
/// mistake for `format`, such as a Git LFS pointer or a pickle.
void refuse_lookalikes(std::string_view start, const std::string& label, std::string_view format);

}  // namespace weightpulse
