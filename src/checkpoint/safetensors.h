#pragma once

#include <map>

#include "base/file.h"
#include "tensor/schema.h"

namespace weightpulse {

using Metadata = std::map<std::string, std::string>;

/// The start of a safetensors file, and where it puts each tensor.
struct SafetensorsHeader {
  Bytes raw;  ///< The length and the JSON, exactly as stored.
  Schema tensors;
  std::vector<uint64_t> offsets;  ///< From the start of the file.
  Metadata metadata = {};

  uint64_t file_size() const { return raw.size() + untied_bytes(tensors, no_ties(tensors.size())); }
};

/// Accepts what the reference reader accepts, apart from repeated names. `label` names the file.
/// Throws CorruptData, or UnsupportedFormat if it is recognisably another kind of file.
SafetensorsHeader read_safetensors_header(const Blob& file, const std::string& label);

/// Lays out new files, with every tensor aligned to its elements. That is one file, unless its
/// header would pass the format's limit. Each takes the next of `tensors`.
std::vector<SafetensorsHeader> make_safetensors_headers(const Schema& tensors,
                                                        const Metadata& metadata = {});

}  // namespace weightpulse
