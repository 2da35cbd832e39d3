#pragma once

#include <map>

#include "base/file.h"

namespace weightpulse {

/// A model's config and tokenizer files, by their path within its folder.
using SideFiles = std::map<std::string, Bytes>;

inline constexpr uint64_t kMaxSideBytes = 256 << 20;

/// The name under which a model's views travel among the side files. No folder gets such a file.
inline constexpr const char* kViewsName = "weightpulse_views.json";

/// A sync keeps these two files in a folder only while it changes the model there. The first is the
/// folder's next note, which names the new version. The second lists the changes to write in place.
inline constexpr const char* kNextNoteName = ".weightpulse.next";
inline constexpr const char* kJournalName = ".weightpulse.journal";

/// Throws CorruptData, which says that a sync has not finished with the model at `path`.
[[noreturn]] void throw_unfinished(const fs::path& path);

/// Whether a relative path stays within its folder, and leads through nothing hidden.
bool is_plain_path(std::string_view name);
/// Whether a file with this relative path travels with the weights. Going by a list of endings
/// leaves out optimizer state, other copies of the weights, and keys.
bool is_side_file(std::string_view name);

/// Lists the side files of `folder` and of its `subfolders`, whose names end in a slash.
std::vector<std::string> list_side_files(const fs::path& folder,
                                         std::vector<std::string> subfolders);
/// Refuses a folder that a sync has not finished with.
SideFiles read_side_files(const fs::path& folder, const std::vector<std::string>& subfolders);
/// Writes each file whose content differs from the copy in `folder`, for the caller to commit.
[[nodiscard]] std::vector<PendingFile> write_side_files(const SideFiles& files,
                                                        const fs::path& folder);

}  // namespace weightpulse
