#include "stream/maintenance.h"

#include "base/clock.h"
#include "base/parallel.h"
#include "stream/layout.h"
#include "stream/navigator.h"

namespace weightpulse {

void add_shortcut(const Ledger& ledger, const Record& head, const Edge& edge) {
  const uint64_t first = edge.from != 0 ? edge.from : edge.to;
  ledger.change_catalog(head, [&](Catalog& catalog) {
    // A prune may have passed it meanwhile, and will then delete the object.
    if (first < catalog.oldest()) return false;
    std::erase_if(catalog.shortcuts,
                  [&](const Edge& old) { return old.from == edge.from && old.to == edge.to; });
    catalog.shortcuts.push_back(edge);
    return true;
  });
}

Pruned prune_stream(const Ledger& ledger, const Record& head, const Retention& retention,
                    bool dry_run) {
  check_retention(retention);
  Store& store = ledger.store();
  std::vector<std::string> keys;
  for (const char* folder : {layout::kObjects, layout::kVersions, layout::kCatalogs}) {
    std::ranges::move(store.list(folder), std::back_inserter(keys));
  }
  Navigator navigator(ledger, head, ledger.newest_catalog(head.stream));
  History history = navigator.read_all();
  // An anchor that has gone missing must not be counted on.
  for (const Edge& edge : history.edges()) {
    const auto is_there = [&](const ObjectRef& object) { return is_stored(store, object); };
    if (edge.from == 0 && !std::ranges::all_of(edge.objects(), is_there))
      history.unusable.insert(edge.object.key);
  }
  const uint64_t oldest = plan_oldest(history, retention, head.version.sequence);
  const double now = wall_time();
  const auto change = [&](Catalog& catalog) { return withdraw(catalog, oldest, retention, now); };
  Catalog catalog = history.catalog;
  if (dry_run) {
    change(catalog);
  } else {
    catalog = ledger.change_catalog(head, change);
  }

  Pruned pruned = {catalog.oldest()};
  try {
    const Record floor = ledger.record(head.stream, plan_floor(catalog, retention, now));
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
  const Ledger ledger(store, options);
  return prune_stream(ledger, ledger.head(), retention, dry_run);
}

}  // namespace weightpulse
