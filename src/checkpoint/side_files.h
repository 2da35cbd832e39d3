#pragma once

#include <map>

#include "base/file.h"

namespace weightpulse {

/// A model's config and tokenizer files, by their path within its folder.
using SideFiles = std::map<std::string, Bytes>;

inline constexpr uint64_t kMaxSideBytes = 256 << 20;

/// Whether a file with this relative path travels with the weights. Going by a list of endings
/// leaves out optimizer state, other copies of the weights, and keys.
bool is_side_file(std::string_view name);

std::vector<std::string> list_side_files(const fs::path& folder);
SideFiles read_side_files(const fs::path& folder);
/// Writes each file that differs, for the caller to commit.
[[nodiscard]] std::vector<PendingFile> write_side_files(const SideFiles& files,
                                                        const fs::path& folder);

}  // namespace weightpulse
