#pragma once

#include <map>

#include "base/file.h"

namespace weightpulse {

inline constexpr uint64_t kMaxIndexBytes = 256 << 20;

/// The names of the shards that an index file lists, for each tensor.
std::map<std::string, std::string> read_weight_map(const fs::path& index);

}  // namespace weightpulse
