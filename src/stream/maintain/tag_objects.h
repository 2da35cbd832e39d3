#pragma once

#include "stream/log/tags.h"

namespace weightpulse {

// A tag's objects are stored before the tag that names them, so objects that no tag names may be
// left over, or about to be named. Each side writes first, and then looks for the other:
//
// - To delete objects: mark their number, read the tags, and stop if one names it. The mark goes
//   only after the objects have.
// - To make a tag: write it, and then ask `is_kept`. If not, start again under another number.
//
// So either the deleter sees the tag, or the tagger sees the mark or the loss. No clock is
// involved.

/// The number that the objects of `tag` share.
uint64_t number_of_objects(const Record& tag);

/// Whether the objects of `tag` are stored and not marked for deletion. If so, and the tag was in
/// the store before this call, the objects stay for as long as the tag does.
bool is_kept(const StreamContext& context, const Record& tag);

/// Deletes the objects with these `numbers`, which were made for the tag `name`, except those that
/// the tag now names.
void free_tag_objects(const StreamContext& context, const std::string& stream,
                      const std::string& name, const std::set<uint64_t>& numbers);

/// Marks the objects that no tag names, and deletes those that were marked `grace` ago or more.
/// Returns the keys of the deleted objects.
std::vector<std::string> prune_tag_objects(const StreamContext& context, const std::string& stream,
                                           Seconds grace, bool dry_run);

}  // namespace weightpulse
