#include "stream/maintain/prune.h"

#include "base/clock.h"
#include "base/parallel.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"
#include "stream/read/route_finder.h"

namespace weightpulse {

Pruned prune_stream(const StreamContext& context, const Record& head, const Retention& retention,
                    bool dry_run) {
  check_retention(retention);
  Store& store = context.store();
  std::vector<std::string> keys;
  for (const char* folder : {key_names::kObjects, key_names::kVersions, key_names::kCatalogs}) {
    std::ranges::move(store.list(folder), std::back_inserter(keys));
  }
  RouteFinder routes(context, head, newest_catalog(context, head.stream));
  History history = routes.read_all();
  // An anchor that has gone missing must not be counted on.
  for (const StoredLink& link : history.links()) {
    const auto is_there = [&](const ObjectRef& object) { return is_stored(store, object); };
    if (link.from == 0 && !std::ranges::all_of(link.objects(), is_there))
      history.unusable.insert(link.object.key);
  }
  const uint64_t oldest = plan_oldest(history, retention, head.version.sequence);
  const double now = wall_time();
  const auto change = [&](Catalog& catalog) { return withdraw(catalog, oldest, retention, now); };
  Catalog catalog = history.catalog;
  if (dry_run) {
    change(catalog);
  } else {
    catalog = change_catalog(context, head, change);
  }

  Pruned pruned = {catalog.oldest()};
  try {
    const Record floor = read_record(context, head.stream, plan_floor(catalog, retention, now));
    pruned.removed = plan_removals(keys, floor, catalog.generation);
  } catch (const NotFound&) {
    // A prune with a shorter grace period has already gone further.
    return pruned;
  }
  if (dry_run) return pruned;
  parallel_for(pruned.removed.size(), store.is_local() ? 1 : 8,
               [&](size_t i, unsigned /*worker*/) { store.remove(pruned.removed[i]); });
  return pruned;
}

Pruned prune(const std::shared_ptr<Store>& store, const Retention& retention,
             const StreamOptions& options, bool dry_run) {
  const StreamContext context(store, options);
  return prune_stream(context, read_head(context), retention, dry_run);
}

}  // namespace weightpulse
