#pragma once

#include "checkpoint/header.h"

namespace weightpulse {

/// Accepts what the reference reader accepts, apart from repeated names. `label` names the file.
/// Throws CorruptData, or UnsupportedFormat if it is recognisably another kind of file.
FileHeader read_safetensors_header(const Blob& file, const std::string& label);

/// Lays out new files, with every tensor aligned to its elements. That is one file, unless its
/// header would pass the format's limit. Each takes the next of `tensors`.
std::vector<FileHeader> make_safetensors_headers(const Schema& tensors,
                                                 const Metadata& metadata = {});

}  // namespace weightpulse
