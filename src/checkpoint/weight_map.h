#pragma once

#include <map>

#include "base/file.h"

namespace weightpulse {

inline constexpr uint64_t kMaxIndexBytes = 256 << 20;

/// Reads an index file, and maps each tensor's name to the name of the file that holds the tensor.
std::map<std::string, std::string> read_weight_map(const fs::path& index);

}  // namespace weightpulse
