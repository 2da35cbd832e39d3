#pragma once

#include <set>

#include "stream/log/commit_log.h"

namespace weightpulse {

// A tag is a record of its own, whose anchor and attachments nothing else shares.

/// Throws InvalidArgument for a bad name.
std::string tag_key(const std::string& name);
/// Empty if there is none. Throws CorruptData or TrustError.
std::optional<Record> read_tag(const StreamContext& context, const std::string& stream,
                               const std::string& name);
/// Those in the list of tags, which may lag. A bad one is passed over, unless `strictly`.
std::vector<Record> read_tags(const StreamContext& context, const std::string& stream,
                              bool strictly);
/// The keys in that list.
std::set<std::string> read_tag_list(const StreamContext& context);
/// The name in the key of a tag.
std::string tag_name(const std::string& key);
/// Makes that list, which serves stores that cannot list keys, say which tags there are.
void relist_tags(const StreamContext& context);
[[noreturn]] void throw_no_tag(const StreamContext& context, const std::string& name);

}  // namespace weightpulse
