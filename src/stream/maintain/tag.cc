#include <weightpulse/history.h>

#include "base/clock.h"
#include "base/text.h"
#include "stream/format/key_names.h"
#include "stream/log/tag_table.h"
#include "stream/maintain/tag_builder.h"

namespace weightpulse {
namespace {

Record newest_to_write_to(const StreamContext& context) {
  const std::optional<Record> head = find_newest(context);
  if (!head) throw_empty(context);
  check_can_write(context, *head);
  return *head;
}

std::optional<Record> find_tag(const TagTable& table, const std::string& name) {
  return table.tags.contains(name) ? std::optional(table.tags.at(name)) : std::nullopt;
}

/// Writes the tags' copies, and then deletes what no tag needs. `ended` is the tag that was moved
/// or deleted. If that was of format 1, nothing but itself says which objects it had.
void tidy(const StreamContext& context, const Record& head, const std::optional<Record>& ended) {
  const TagTable table = settle_tags(context, head.stream);
  std::vector<std::string> keys = unneeded_keys(table, context.store().list(key_names::kObjects));
  if (ended && ended->move == 0) {
    for (const std::string& key : named_keys({.tags = {{"", *ended}}})) {
      if (key_names::number_of(key) >= key_names::kFirstRandomNumber) keys.push_back(key);
    }
  }
  for (const std::string& key : keys) context.store().remove(key);
}

/// Adds `own`, which was built on `before` under `number`, unless a rival has changed that tag or
/// deleted what it shares. Ends the reservation either way. Returns whether the tag was added.
bool commit_tag(const StreamContext& context, const Record& head, const TagTable& before,
                Record own, uint64_t number) {
  const auto move_in = [&](const TagTable& table) {
    const std::optional<Record> tag = find_tag(table, own.tag);
    return tag ? std::optional(tag->move) : std::nullopt;
  };
  bool is_added = false;
  change_tags(context, head, [&](TagTable& table) {
    const std::set<std::string> named = named_keys(table);
    const auto is_kept = [&](const ObjectRef& object) {
      return key_names::number_of(object.key) == number || named.contains(object.key);
    };
    const bool was_reserved = table.reserved.erase(number) != 0;
    is_added = was_reserved && move_in(table) == move_in(before) &&
               std::ranges::all_of(own.objects(), is_kept);
    own.move = table.generation;
    if (is_added) table.tags[own.tag] = own;
    return was_reserved;
  });
  return is_added;
}

/// Users delete tags to make room, and the table itself needs some.
void make_room(const StreamContext& context, const Record& head, const std::string& name) {
  TagTable table = newest_tags(context, head.stream);
  table.tags.erase(name);
  for (const std::string& key : unneeded_keys(table, context.store().list(key_names::kObjects)))
    context.store().remove(key);
}

}  // namespace

Version tag(const std::shared_ptr<Store>& store, const std::string& name,
            const TagOptions& options) {
  constexpr int kMaxTries = 8;
  std::ignore = tag_key(name);
  const StreamContext context(store, options.stream);
  const Record head = newest_to_write_to(context);
  RouteFinder routes(context, head, newest_catalog(context, head.stream));
  Record wanted = routes.find(options.version);
  wanted.tag = name;
  TagBuilder builder(context, routes, wanted);
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const std::optional<Record> old = find_tag(settle_tags(context, head.stream), name);
    // A damaged tag of format 1 may name another version.
    if (!old && !options.force && read_tag(context, head.stream, name)) continue;
    if (old && old->version != wanted.version && !options.force) {
      throw Conflict(concat("tag ", quote(name), " already names version ", old->version.sequence,
                            " (step ", old->version.step, "); to move it, use force (--force)"));
    }
    if (old && old->version == wanted.version && builder.are_sound(old->objects()))
      return wanted.version;
    const TagTable table = change_tags(context, head, [](TagTable& next) {
      next.reserved[key_names::kFirstTagNumber + next.generation] = wall_time();
      return true;
    });
    const uint64_t number = key_names::kFirstTagNumber + table.generation;
    // The tag counts as it was when it was judged above.
    TagTable before = table;
    before.tags.erase(name);
    if (old) before.tags[name] = *old;
    const bool is_added = commit_tag(context, head, before, builder.build(before, number), number);
    tidy(context, head, is_added ? old : std::nullopt);
    if (is_added) return wanted.version;
  }
  throw Conflict(
      concat("others keep changing or pruning the tags of ", store->name(), "; tag again"));
}

void untag(const std::shared_ptr<Store>& store, const std::string& name,
           const StreamOptions& options) {
  const std::string key = tag_key(name);
  const StreamContext context(store, options);
  const Record head = newest_to_write_to(context);
  const std::optional<Record> old = find_tag(newest_tags(context, head.stream), name);
  if (!old && !get_sealed(context, key)) throw_no_tag(context, name);
  const auto erase = [&](TagTable& table) {
    return table.tags.contains(name) && table.tags.extract(name).mapped().move != 0;
  };
  try {
    change_tags(context, head, erase);
  } catch (const Error& error) {
    if (!is_full(error)) throw;
    make_room(context, head, name);
    change_tags(context, head, erase);
  }
  context.store().remove(key);
  tidy(context, head, old);
}

}  // namespace weightpulse
