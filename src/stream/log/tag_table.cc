#include "stream/log/tag_table.h"

#include "base/parallel.h"
#include "base/text.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kMoves;
using key_names::numbered;

constexpr int kMaxRounds = 20;
using Copies = std::map<std::string, Record>;

[[noreturn]] void throw_contended(const StreamContext& context) {
  throw Conflict(concat("others keep changing the tags of ", context.store().name()));
}

/// The copies that can be read.
Copies read_copies(const StreamContext& context, const std::string& stream) {
  // Both the tag list and the store's listing may lag, so use both.
  std::set<std::string> listed = read_tag_list(context);
  std::ranges::copy_if(context.store().list(key_names::kTags), std::inserter(listed, listed.end()),
                       key_names::is_tag);
  const std::vector<std::string> keys(listed.begin(), listed.end());
  Copies copies;
  std::mutex mutex;
  parallel_for(keys.size(), context.store().is_local() ? 1 : MonitoredStore::kConnections,
               [&](size_t i, unsigned /*worker*/) {
                 try {
                   const std::optional<Record> tag = read_tag(context, stream, tag_name(keys[i]));
                   const std::scoped_lock lock(mutex);
                   if (tag) copies[tag->tag] = *tag;
                 } catch (const Error& error) {
                   if (!is_bad_data(error)) throw;
                   context.warn_once(error, "going on without it");
                 }
               });
  return copies;
}

/// Sets `generation` to the highest that exists, and returns its bytes. The listing may lag.
std::optional<Bytes> find_last(const StreamContext& context, uint64_t& generation) {
  for (int tries = 0; tries < kMaxRounds; ++tries) {
    generation = highest_listed(context, kMoves);
    std::optional<Bytes> last;
    if (generation != 0) last = get_sealed(context, numbered(kMoves, generation));
    while (std::optional<Bytes> next = get_sealed(context, numbered(kMoves, generation + 1))) {
      last = std::move(next);
      ++generation;
    }
    if (last || generation == 0) return last;
  }
  throw StoreError(
      concat(context.label(numbered(kMoves, generation)), " is listed, but cannot be read"));
}

/// `copies` must have been read before this call. A copy that is newer than the table then shows
/// that the table is lost or damaged, and stands in for it.
TagTable read_table(const StreamContext& context, const std::string& stream, const Copies& copies) {
  TagTable table = {stream};
  uint64_t last = 0;
  if (const std::optional<Bytes> sealed = find_last(context, last)) {
    const std::string label = context.label(numbered(kMoves, last));
    try {
      table = parse_tag_table(unseal(*sealed, context.keyring(), label).body, label);
      if (table.stream != stream || table.generation != last)
        throw TrustError(concat(label, " is really generation ", table.generation, " of stream ",
                                quote(table.stream)));
    } catch (const CorruptData& error) {
      context.warn_once(error, "going by the tags' copies");
    }
  }
  for (const auto& [name, copy] : copies) {
    if (copy.move == 0) table.tags.try_emplace(name, copy);
    if (copy.move > table.generation) table.tags[name] = copy;
    last = std::max(last, copy.move);
  }
  table.generation = last;
  return table;
}

}  // namespace

TagTable newest_tags(const StreamContext& context, const std::string& stream) {
  return read_table(context, stream, read_copies(context, stream));
}

TagTable change_tags(const StreamContext& context, const Record& head,
                     const std::function<bool(TagTable&)>& change) {
  for (int tries = 0; tries < kMaxRounds; ++tries) {
    TagTable table = newest_tags(context, head.stream);
    ++table.generation;
    if (!change(table)) return table;
    check_can_write(context, head);
    if (create_sealed(context, numbered(kMoves, table.generation),
                      seal(to_json(table), context.keyring(), 2), head.single_writer) &&
        remove_old_generations(context, kMoves, table.generation))
      return table;
  }
  throw_contended(context);
}

/// Another writer may overwrite a copy with an older one, so all are checked again after any write.
TagTable settle_tags(const StreamContext& context, const std::string& stream) {
  for (int tries = 0; tries < kMaxRounds; ++tries) {
    const Copies copies = read_copies(context, stream);
    TagTable table = read_table(context, stream, copies);
    bool has_written = false;
    for (const auto& [name, tag] : table.tags) {
      if (copies.contains(name) && copies.at(name).move == tag.move) continue;
      context.store().put(tag_key(name),
                          BlobView(seal(to_json(tag), context.keyring(), tag.format())));
      has_written = true;
    }
    for (const auto& [name, copy] : copies) {
      if (table.tags.contains(name)) continue;
      context.store().remove(tag_key(name));
      has_written = true;
    }
    if (has_written) continue;
    relist_tags(context);
    return table;
  }
  throw_contended(context);
}

std::set<std::string> named_keys(const TagTable& table) {
  std::set<std::string> keys;
  for (const auto& [name, tag] : table.tags) {
    for (const ObjectRef& object : tag.objects())
      std::ranges::move(object.keys(), std::inserter(keys, keys.end()));
  }
  return keys;
}

std::vector<std::string> unneeded_keys(const TagTable& table, std::vector<std::string> listed) {
  const std::set<std::string> named = named_keys(table);
  std::erase_if(listed, [&](const std::string& key) {
    const uint64_t number = key_names::number_of(key).value_or(0);
    return number < key_names::kFirstTagNumber ||
           number > key_names::kFirstTagNumber + table.generation ||
           table.reserved.contains(number) || named.contains(key);
  });
  return listed;
}

}  // namespace weightpulse
