#include "stream/log/catalog.h"

#include "base/text.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"

namespace weightpulse {

namespace {

using key_names::numbered;

Catalog open_catalog(const StreamContext& context, ByteView sealed, const std::string& key,
                     const std::string& stream) {
  Catalog catalog =
      parse_catalog(unseal(sealed, context.keyring(), context.label(key)).body, context.label(key));
  if (catalog.stream != stream)
    throw TrustError(concat(context.label(key), " belongs to another stream"));
  return catalog;
}

Catalog numbered_catalog(const StreamContext& context, const std::string& stream,
                         uint64_t generation) {
  const std::string key = numbered(key_names::kCatalogs, generation);
  const std::optional<Bytes> sealed = get_sealed(context, key);
  if (!sealed) throw NotFound(concat(context.label(key), " is missing"));
  Catalog found = open_catalog(context, *sealed, key, stream);
  if (found.generation != generation)
    throw TrustError(concat(context.label(key), " is really generation ", found.generation));
  return found;
}

}  // namespace

Catalog read_catalog(const StreamContext& context, const std::string& stream) {
  try {
    if (const auto sealed = get_sealed(context, key_names::kCatalogHead))
      return open_catalog(context, *sealed, key_names::kCatalogHead, stream);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context.warn(concat(error.what(), "; going on without it"));
  }
  return {stream};
}

bool look_past(const StreamContext& context, Catalog& known) {
  const uint64_t first = known.generation;
  try {
    while (true) known = numbered_catalog(context, known.stream, known.generation + 1);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
  }
  return known.generation != first;
}

Catalog newest_catalog(const StreamContext& context, const std::string& stream) {
  const uint64_t generation = highest_listed(context, key_names::kCatalogs);
  if (generation == 0) return {stream};
  try {
    return numbered_catalog(context, stream, generation);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    Catalog copy = read_catalog(context, stream);
    if (copy.generation != generation) throw;
    return copy;
  }
}

Catalog change_catalog(const StreamContext& context, const Record& head,
                       const std::function<bool(Catalog&)>& change) {
  constexpr int kMaxTries = 20;
  check_can_write(context, head);
  for (int tries = 0; tries < kMaxTries; ++tries) {
    Catalog changed = newest_catalog(context, head.stream);
    if (change(changed)) {
      ++changed.generation;
      const Bytes sealed = seal(to_json(changed), context.keyring());
      if (sealed.size() > key_names::kMaxRecordBytes) {
        throw InvalidArgument(
            concat("the catalog of ", context.store().name(), " is full; prune the stream"));
      }
      if (!context.store().create(numbered(key_names::kCatalogs, changed.generation),
                                  BlobView(sealed)))
        continue;
    }
    // Another writer may move the copy meanwhile, so it is checked again after each write.
    for (; tries < kMaxTries && read_catalog(context, head.stream).generation != changed.generation;
         ++tries) {
      const Bytes sealed = seal(to_json(changed), context.keyring());
      context.store().put(key_names::kCatalogHead, BlobView(sealed));
      changed = newest_catalog(context, head.stream);
    }
    return changed;
  }
  throw Conflict(concat("others keep changing the catalog of ", context.store().name()));
}

void add_link(const StreamContext& context, const Record& head, const StoredLink& link) {
  const uint64_t first = link.from != 0 ? link.from : link.to;
  change_catalog(context, head, [&](Catalog& catalog) {
    // A prune may have passed it meanwhile, and will then delete the object.
    if (first < catalog.oldest()) return false;
    std::erase_if(catalog.links, [&](const StoredLink& old) {
      return old.from == link.from && old.to == link.to;
    });
    catalog.links.push_back(link);
    return true;
  });
}

}  // namespace weightpulse
