#include <weightpulse/history.h>

#include "base/text.h"
#include "base/wire.h"
#include "stream/format/attachments.h"
#include "stream/format/download.h"
#include "stream/format/draft.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"
#include "stream/format/untrained.h"
#include "stream/maintain/tag_objects.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

Record newest_to_write_to(const StreamContext& context) {
  const std::optional<Record> head = find_newest(context);
  if (!head) throw_empty(context);
  check_can_write(context, *head);
  return *head;
}

/// A version's anchor and attachments, ready to be stored for a tag as often as it takes.
class TagCopy {
 public:
  TagCopy(const StreamContext& context, RouteFinder& routes, const Record& record)
      : context_(context),
        record_(record),
        anchor_(context, record.codec, nullptr, Rebuilt(routes, record.version).source(),
                record.version.step),
        tensors_(read_attachment(context, record.tensors)) {
    check_rebuilt(anchor_.summary.digest, record.version);
    if (record.files) files_ = read_attachment(context, *record.files);
    if (record.headers) headers_ = read_attachment(context, *record.headers);
    if (!record.untrained) return;
    const Patch untrained = read_untrained(context, *record.untrained);
    untrained_.emplace(context, record.codec, nullptr, PatchedSource(nullptr, {&untrained, 1}), 0);
    if (untrained_->summary.digest != untrained.target())
      throw CorruptData("the untrained tensors do not rebuild to their digest");
  }

  /// Stores the objects, and returns the tag record that names them. The objects' number is random,
  /// so that two tags share nothing even if they are made at once.
  Record send() const {
    constexpr uint64_t kFirst = key_names::kFirstTagNumber;
    const uint64_t number = kFirst + WireReader(random_bytes(8)).fixed<uint64_t>() % (kFirst / 9);
    Record tag = record_;
    tag.link = anchor_.send(context_.store(), 0, tag.version.sequence, number);
    tag.tensors = attach(context_, tensors_, std::nullopt, number);
    if (tag.files) tag.files = attach(context_, files_, std::nullopt, number);
    if (tag.headers) tag.headers = attach(context_, headers_, std::nullopt, number);
    if (untrained_) tag.untrained = attach_untrained(context_, *untrained_, number);
    return tag;
  }

 private:
  const StreamContext& context_;
  Record record_;
  Draft anchor_;
  Buffer<uint8_t> tensors_;
  Buffer<uint8_t> files_;
  Buffer<uint8_t> headers_;
  std::optional<Draft> untrained_;
};

/// With `force`, a tag that cannot be read counts as absent. A later prune deletes its objects.
std::optional<Record> read_present(const StreamContext& context, const std::string& stream,
                                   const std::string& name, bool force) {
  try {
    return read_tag(context, stream, name);
  } catch (const Error& error) {
    if (!force || !is_bad_data(error)) throw;
    context.warn_once(error, "removing it");
    return std::nullopt;
  }
}

/// Reads all of a tag's objects, since only that shows damage.
bool is_sound(const StreamContext& context, const Record& tag) {
  try {
    for (const ObjectRef& object : tag.objects()) download(context, object);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context.warn_once(error, concat("storing tag ", quote(tag.tag), " again"));
    return false;
  }
  return is_kept(context, tag);
}

/// Writes a tag, unless it already names another version and `force` is off. Returns the version
/// that the tag then names, which a rival may have chosen. Adds to `numbers` the number of every
/// set of objects that the tag has named or was meant to name.
Version write_tag(const StreamContext& context, const TagCopy& copy, bool force, bool single_writer,
                  std::set<uint64_t>& numbers) {
  constexpr int kMaxTries = 5;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const Record own = copy.send();
    numbers.insert(number_of_objects(own));
    // Never replace a good tag with a tag whose objects are being deleted.
    if (!is_kept(context, own)) continue;
    const std::optional<Record> old = read_present(context, own.stream, own.tag, force);
    if (old && old->version != own.version && !force) return old->version;
    if (old) numbers.insert(number_of_objects(*old));
    const Bytes sealed = seal(to_json(own), context.keyring());
    if (old || force) {
      context.store().put(tag_key(own.tag), BlobView(sealed));
    } else {
      create_sealed(context, tag_key(own.tag), sealed, single_writer);
    }
    const std::optional<Record> stored = read_present(context, own.stream, own.tag, force);
    if (!stored || (old && number_of_objects(*stored) == number_of_objects(*old))) continue;
    if (stored->version != own.version || is_kept(context, *stored)) return stored->version;
  }
  throw Conflict(concat("others keep deleting the tag or its anchor from ", context.store().name(),
                        " as it is written; prune less often, and tag again"));
}

}  // namespace

Version tag(const std::shared_ptr<Store>& store, const std::string& name,
            const TagOptions& options) {
  std::ignore = tag_key(name);
  const StreamContext context(store, options.stream);
  const Record head = newest_to_write_to(context);
  RouteFinder routes(context, head, newest_catalog(context, head.stream));
  Record wanted = routes.find(options.version);
  wanted.tag = name;
  const std::optional<Record> old =
      options.force ? std::nullopt : read_tag(context, head.stream, name);
  Version named;
  std::set<uint64_t> numbers;
  if (old && (old->version != wanted.version || is_sound(context, *old))) {
    named = old->version;
  } else {
    named = write_tag(context, TagCopy(context, routes, wanted), options.force, head.single_writer,
                      numbers);
  }
  relist_tags(context);
  free_tag_objects(context, head.stream, name, numbers);
  // If two forced moves race, both succeed and the later move stands.
  if (named != wanted.version && !options.force) {
    throw Conflict(concat("tag ", quote(name), " already names version ", named.sequence, " (step ",
                          named.step, "); to move it, use force (--force)"));
  }
  return wanted.version;
}

void untag(const std::shared_ptr<Store>& store, const std::string& name,
           const StreamOptions& options) {
  const std::string key = tag_key(name);
  const StreamContext context(store, options);
  const Record head = newest_to_write_to(context);
  if (!get_sealed(context, key)) throw_no_tag(context, name);
  const std::optional<Record> old = read_present(context, head.stream, name, true);
  context.store().remove(key);
  if (old) free_tag_objects(context, head.stream, name, {number_of_objects(*old)});
  relist_tags(context);
}

}  // namespace weightpulse
