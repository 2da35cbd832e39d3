#include "stream/maintain/tag_objects.h"

#include "base/clock.h"
#include "base/text.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"

namespace weightpulse {
namespace {

/// The objects and marks that have one tag number.
struct Numbered {
  std::vector<std::string> objects;
  std::vector<std::string> marks;
  std::optional<double> marked;  ///< The time of the first mark.
};
using ByNumber = std::map<uint64_t, Numbered>;

/// A mark is "marks/NUMBER-TIME". It has no bytes, so that it seldom needs room on a full disk.
ByNumber list_marks(Store& store) {
  ByNumber found;
  for (const std::string& key : store.list(key_names::kMarks)) {
    const std::vector<std::string_view> parts = split(split(key, '/').back(), '-');
    const uint64_t number = parse_number(parts.front()).value_or(0);
    const std::optional<uint64_t> seconds = parse_number(parts.back());
    if (parts.size() != 2 || number < key_names::kFirstTagNumber || !seconds) continue;
    Numbered& keys = found[number];
    const auto time = static_cast<double>(*seconds);
    keys.marks.push_back(key);
    keys.marked = std::min(keys.marked.value_or(time), time);
  }
  return found;
}

/// Marks are listed first, so a mark whose objects are not listed afterwards is no longer needed.
ByNumber list_marks_and_objects(Store& store) {
  ByNumber found = list_marks(store);
  for (const std::string& key : store.list(key_names::kObjects)) {
    const uint64_t number = key_names::number_of(key).value_or(0);
    if (number >= key_names::kFirstTagNumber) found[number].objects.push_back(key);
  }
  return found;
}

/// Leaves a number unmarked if the store is full.
void mark_all(Store& store, ByNumber& found, double now, bool dry_run) {
  const auto seconds = static_cast<uint64_t>(now);
  for (auto& [number, keys] : found) {
    if (keys.marked) continue;
    const std::string mark = concat(key_names::numbered(key_names::kMarks, number), "-", seconds);
    try {
      if (!dry_run) store.put(mark, BlobView(ByteView()));
      keys.marks.push_back(mark);
      keys.marked = static_cast<double>(seconds);
    } catch (const Error& error) {
      if (!is_full(error)) throw;
    }
  }
}

/// Removes from `found` the objects that the tag at `key` names. An unreadable tag might name any
/// objects, so it clears `found`.
void spare_named(const StreamContext& context, const std::string& stream, const std::string& key,
                 ByNumber& found) {
  try {
    if (const std::optional<Record> tag = read_tag(context, stream, tag_name(key))) {
      for (const ObjectRef& object : tag->objects())
        found.erase(key_names::number_of(object.key).value_or(0));
    } else if (std::ranges::count(context.store().list(key_names::kTags), key) != 0) {
      // A key that we are forbidden to read looks like a missing key.
      found.clear();
    }
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context.warn_once(error, "keeping every tag's objects until that tag is replaced or deleted");
    found.clear();
  }
}

void spare_all_named(const StreamContext& context, const std::string& stream, ByNumber& found) {
  if (found.empty()) return;
  // Both the tag list and the store's listing may lag, so use both.
  std::set<std::string> keys = read_tag_list(context);
  std::ranges::copy_if(context.store().list(key_names::kTags), std::inserter(keys, keys.end()),
                       key_names::is_tag);
  for (const std::string& key : keys) spare_named(context, stream, key, found);
}

void remove_all(Store& store, const ByNumber& found) {
  for (const auto& [number, keys] : found) {
    for (const std::string& key : keys.objects) store.remove(key);
    for (const std::string& key : keys.marks) store.remove(key);
  }
}

}  // namespace

uint64_t number_of_objects(const Record& tag) {
  return key_names::number_of(tag.link.object.key).value_or(0);
}

bool is_kept(const StreamContext& context, const Record& tag) {
  if (list_marks(context.store()).contains(number_of_objects(tag))) return false;
  return std::ranges::all_of(
      tag.objects(), [&](const ObjectRef& object) { return is_stored(context.store(), object); });
}

void free_tag_objects(const StreamContext& context, const std::string& stream,
                      const std::string& name, const std::set<uint64_t>& numbers) {
  if (numbers.empty()) return;
  ByNumber found = list_marks_and_objects(context.store());
  std::erase_if(found, [&](const auto& entry) { return !numbers.contains(entry.first); });
  spare_named(context, stream, tag_key(name), found);
  if (found.empty()) return;
  // Users delete tags to make room, so go on even if the store is too full for a mark.
  mark_all(context.store(), found, wall_time(), false);
  spare_named(context, stream, tag_key(name), found);
  remove_all(context.store(), found);
}

std::vector<std::string> prune_tag_objects(const StreamContext& context, const std::string& stream,
                                           Seconds grace, bool dry_run) {
  ByNumber found = list_marks_and_objects(context.store());
  if (found.empty()) return {};
  spare_all_named(context, stream, found);
  const double now = wall_time();
  mark_all(context.store(), found, now, dry_run);
  std::erase_if(found, [&](const auto& entry) {
    const std::optional<double>& marked = entry.second.marked;
    return !marked || *marked + grace.count() > now;
  });
  spare_all_named(context, stream, found);

  std::vector<std::string> removed;
  for (const auto& [number, keys] : found)
    std::ranges::copy(keys.objects, std::back_inserter(removed));
  if (dry_run) return removed;
  remove_all(context.store(), found);
  // A process that was killed may have written a tag without adding it to the tag list.
  relist_tags(context);
  return removed;
}

}  // namespace weightpulse
