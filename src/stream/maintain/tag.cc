#include <weightpulse/history.h>

#include "base/text.h"
#include "base/wire.h"
#include "stream/format/attachments.h"
#include "stream/format/draft.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"
#include "stream/log/tags.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

Record newest_to_write_to(const StreamContext& context) {
  const std::optional<Record> head = find_newest(context);
  if (!head) throw_empty(context);
  check_can_write(context, *head);
  return *head;
}

/// Every release prunes objects by the number in their key, and no version gets this far. It is
/// random so that two tags share nothing, even if they are made at once.
uint64_t lasting_number() {
  constexpr uint64_t kFirst = 900'000'000'000;
  return kFirst + WireReader(random_bytes(8)).fixed<uint64_t>() % (kFirst / 9);
}

Record store_copy(const StreamContext& context, RouteFinder& routes, Record record) {
  const uint64_t number = lasting_number();
  const Rebuilt rebuilt(routes, record.version);
  const Draft anchor(context, record.codec, nullptr, rebuilt.source(), record.version.step);
  check_rebuilt(anchor.summary.digest, record.version);
  const auto copy = [&](Attachment& attachment) {
    attachment = attach(context, read_attachment(context, attachment), std::nullopt, number);
  };
  copy(record.tensors);
  if (record.files) copy(*record.files);
  if (record.headers) copy(*record.headers);
  record.link = anchor.send(context.store(), 0, record.version.sequence, number);
  return record;
}

void remove_objects(const StreamContext& context, const Record& tag) {
  for (const ObjectRef& object : tag.objects()) {
    for (const std::string& key : object.keys()) context.store().remove(key);
  }
}

/// A tag that cannot be read may still be replaced or deleted. Its objects are then unknown.
std::optional<Record> read_doomed(const StreamContext& context, const Record& head,
                                  const std::string& name) {
  try {
    return read_tag(context, head.stream, name);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context.warn(error.what());
    return std::nullopt;
  }
}

}  // namespace

Version tag(const std::shared_ptr<Store>& store, const std::string& name,
            const TagOptions& options) {
  const std::string key = tag_key(name);
  if (options.step && options.sequence)
    throw InvalidArgument("name a step or a sequence number, not both");
  if (options.sequence == 0U) throw InvalidArgument("sequence numbers start at 1");
  const StreamContext context(store, options.stream);
  const Record head = newest_to_write_to(context);
  RouteFinder routes(context, head, newest_catalog(context, head.stream));
  Record wanted = options.step ? routes.find_step(*options.step)
                               : routes.record(options.sequence.value_or(head.version.sequence));
  wanted.tag = name;
  std::optional<Record> old =
      options.force ? read_doomed(context, head, name) : read_tag(context, head.stream, name);
  if (options.force || !old) {
    const Record own = store_copy(context, routes, wanted);
    const Bytes sealed = seal(to_json(own), context.keyring());
    if (options.force) {
      context.store().put(key, BlobView(sealed));
      if (old) remove_objects(context, *std::exchange(old, std::nullopt));
    } else if (!create_sealed(context, key, sealed, head.single_writer)) {
      old = read_tag(context, head.stream, name);
      if (!old) throw Conflict(concat("others keep changing tag ", quote(name)));
      if (old->link.object.key != own.link.object.key) remove_objects(context, own);
    }
  }
  relist_tags(context);
  if (old && old->version != wanted.version) {
    throw Conflict(concat("tag ", quote(name), " already names version ", old->version.sequence,
                          " (step ", old->version.step, "); to move it, use force (--force)"));
  }
  return wanted.version;
}

void untag(const std::shared_ptr<Store>& store, const std::string& name,
           const StreamOptions& options) {
  const std::string key = tag_key(name);
  const StreamContext context(store, options);
  const Record head = newest_to_write_to(context);
  if (!get_sealed(context, key)) throw_no_tag(context, name);
  const std::optional<Record> old = read_doomed(context, head, name);
  context.store().remove(key);
  if (old) remove_objects(context, *old);
  relist_tags(context);
}

}  // namespace weightpulse
