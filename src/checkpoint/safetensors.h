#pragma once

#include "checkpoint/header.h"

namespace weightpulse {

/// While a file is written in place, this mark stands in the upper half of its header's length,
/// which is otherwise zeros. Every other reader then refuses the file, so nothing loads a mixture.
inline constexpr std::string_view kUnfinishedMark = "BUSY";
inline constexpr size_t kUnfinishedMarkOffset = 4;

/// Accepts what the reference reader accepts, apart from repeated names, and also a file with
/// kUnfinishedMark. `label` names the file in errors. Throws CorruptData, or UnsupportedFormat if
/// the file is recognisably of another format.
FileHeader read_safetensors_header(const Blob& file, const std::string& label);

/// Lays out new files, with every tensor aligned to its element size. The result is one file,
/// unless its header would pass the format's limit. Each file then takes the next run of `tensors`.
std::vector<FileHeader> make_safetensors_headers(const Schema& tensors,
                                                 const Metadata& metadata = {});

}  // namespace weightpulse
