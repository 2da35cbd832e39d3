#include "stream/log/tags.h"

#include "base/text.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

std::string stored_tag_list(const StreamContext& context) {
  return std::string(as_text(get_sealed(context, key_names::kTagList).value_or(Bytes())));
}

}  // namespace

std::string tag_key(const std::string& name) {
  std::string key = concat(key_names::kTags, "/", name);
  if (!key_names::is_tag(key)) {
    throw InvalidArgument(concat("the tag ", quote(name),
                                 " must have up to 64 letters, digits and \"-_.\", and start with "
                                 "a letter"));
  }
  return key;
}

void throw_no_tag(const StreamContext& context, const std::string& name) {
  throw NotFound(concat(context.store().name(), " has no tag ", quote(name)));
}

std::optional<Record> read_tag(const StreamContext& context, const std::string& stream,
                               const std::string& name) {
  const std::optional<Bytes> sealed = get_sealed(context, tag_key(name));
  if (!sealed) return std::nullopt;
  const std::string label = context.label(tag_key(name));
  Record record = parse_record(unseal(*sealed, context.keyring(), label).body, label, "tag");
  if (record.stream != stream || record.tag != name) {
    throw TrustError(
        concat(label, " is really tag ", quote(record.tag), " of stream ", quote(record.stream)));
  }
  return record;
}

std::set<std::string> read_tag_list(const StreamContext& context) {
  const std::string list = stored_tag_list(context);
  std::set<std::string> keys;
  for (const std::string_view key : split(list, '\n')) {
    if (key_names::is_tag(key)) keys.emplace(key);
  }
  return keys;
}

std::string tag_name(const std::string& key) { return key.substr(key.find('/') + 1); }

std::vector<Record> read_tags(const StreamContext& context, const std::string& stream,
                              bool strictly) {
  std::vector<Record> tags;
  std::set<std::string> keys;
  try {
    keys = read_tag_list(context);
  } catch (const Unavailable&) {
    if (strictly) throw;
  }
  for (const std::string& key : keys) {
    try {
      if (auto record = read_tag(context, stream, tag_name(key)))
        tags.push_back(std::move(*record));
    } catch (const Error& error) {
      if (strictly || !is_bad_data(error)) throw;
      context.warn_once(error, "going on without it");
    }
  }
  return tags;
}

void relist_tags(const StreamContext& context) {
  constexpr int kMaxTries = 20;
  // Another writer may overwrite the list with an older one, so it is checked after each write.
  for (int tries = 0; tries < kMaxTries; ++tries) {
    std::string list;
    for (const std::string& key : context.store().list(key_names::kTags)) list += key + "\n";
    if (list == stored_tag_list(context)) return;
    context.store().put(key_names::kTagList, BlobView(as_bytes(list)));
  }
}

}  // namespace weightpulse
