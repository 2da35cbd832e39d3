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

/// Drops, from the older half of the links, the merged patches and every second anchor. Versions
/// stay reachable, since the first anchor stays. Returns false if nothing could go.
bool thin(Catalog& catalog) {
  std::vector<StoredLink>& links = catalog.links;
  std::ranges::stable_sort(links, {}, &StoredLink::to);
  std::vector<StoredLink> kept;
  for (size_t i = 0, anchors = 0; i < links.size(); ++i) {
    if (i >= links.size() / 2 || (links[i].from == 0 && anchors++ % 2 == 0)) {
      kept.push_back(links[i]);
    } else if (links[i].from != 0) {
      catalog.thinned = std::max(catalog.thinned, links[i].to);
    }
  }
  links.swap(kept);
  return links.size() < kept.size();
}

Bytes seal_within_limit(const StreamContext& context, Catalog& catalog) {
  while (true) {
    Bytes sealed = seal(to_json(catalog), context.keyring());
    if (sealed.size() <= key_names::kMaxRecordBytes || !thin(catalog)) return sealed;
  }
}

}  // namespace

Catalog read_catalog_strictly(const StreamContext& context, const std::string& stream) {
  const std::optional<Bytes> sealed = get_sealed(context, key_names::kCatalogHead);
  return sealed ? open_catalog(context, *sealed, key_names::kCatalogHead, stream) : Catalog{stream};
}

Catalog read_catalog(const StreamContext& context, const std::string& stream) {
  try {
    return read_catalog_strictly(context, stream);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context.warn_once(error, "going on without it");
    return {stream};
  }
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
  // The copy under the `catalog` key stands in for a generation that is lost or damaged.
  Catalog copy = read_catalog(context, stream);
  if (generation == 0 || copy.generation > generation) return copy;
  try {
    return numbered_catalog(context, stream, generation);
  } catch (const Error& error) {
    if (!is_bad_data(error) || copy.generation != generation) throw;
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
      // A withdrawal that counts on a lost anchor would delete the versions that are left.
      check_not_rolled_back(context, head);
      ++changed.generation;
      const Bytes sealed = seal_within_limit(context, changed);
      if (!create_sealed(context, numbered(key_names::kCatalogs, changed.generation), sealed,
                         head.single_writer) ||
          !remove_old_generations(context, key_names::kCatalogs, changed.generation))
        continue;
    }
    // Another writer may overwrite the `catalog` key meanwhile, so check it again after each write.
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
    // A prune may have withdrawn the link's version meanwhile, and will then delete the object.
    if (first < catalog.oldest()) return false;
    std::erase_if(catalog.links, [&](const StoredLink& old) {
      return old.from == link.from && old.to == link.to;
    });
    catalog.links.push_back(link);
    return true;
  });
}

}  // namespace weightpulse
