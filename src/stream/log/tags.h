#pragma once

#include <set>

#include "stream/log/commit_log.h"

namespace weightpulse {

// Readers go by the copy of each tag under its own key. Writers go by the table, in tag_table.h.

/// Throws InvalidArgument for a bad name.
std::string tag_key(const std::string& name);
/// Empty if there is no such tag. Throws CorruptData or TrustError.
std::optional<Record> read_tag(const StreamContext& context, const std::string& stream,
                               const std::string& name);
/// The tags in the tag list, which may lag. A bad tag is skipped, unless `strictly`.
std::vector<Record> read_tags(const StreamContext& context, const std::string& stream,
                              bool strictly);
/// The keys in the tag list.
std::set<std::string> read_tag_list(const StreamContext& context);
/// The name in the key of a tag.
std::string tag_name(const std::string& key);
/// Rewrites the tag list to name the tags that exist. The list serves stores that cannot list keys.
void relist_tags(const StreamContext& context);
[[noreturn]] void throw_no_tag(const StreamContext& context, const std::string& name);

}  // namespace weightpulse
