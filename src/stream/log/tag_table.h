#pragma once

#include "stream/log/tags.h"

namespace weightpulse {

// The table of tags is a third create-only log. Objects for a tag are stored under a number that a
// generation has reserved, and a later generation names them only while that reservation stands.
// So an object that the newest generation neither names nor has reserved is never needed again.

/// The table that was really committed last, and the tags of format 1.
TagTable newest_tags(const StreamContext& context, const std::string& stream);
/// Applies `change` to the newest table, whose generation has been raised already, and commits the
/// result. Retries if another writer got there first. `change` returns whether to commit.
TagTable change_tags(const StreamContext& context, const Record& head,
                     const std::function<bool(TagTable&)>& change);
/// Brings the tags' copies and their list up to the newest table, and returns that table.
TagTable settle_tags(const StreamContext& context, const std::string& stream);

/// The keys of the objects that the table's tags name.
std::set<std::string> named_keys(const TagTable& table);
/// Those of the objects `listed` that were stored for tags, and that no table from `table` on
/// needs.
std::vector<std::string> unneeded_keys(const TagTable& table, std::vector<std::string> listed);

}  // namespace weightpulse
