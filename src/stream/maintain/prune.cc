#include "stream/maintain/prune.h"

#include "base/clock.h"
#include "base/parallel.h"
#include "stream/fleet/worker_registry.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"
#include "stream/log/tag_table.h"
#include "stream/read/route_finder.h"

namespace weightpulse {
namespace {

std::vector<std::string> records_before(std::vector<std::string> keys, uint64_t sequence) {
  std::erase_if(keys, [&](const std::string& key) {
    return !key.starts_with(key_names::kVersions) ||
           key_names::number_of(key).value_or(sequence) >= sequence;
  });
  return keys;
}

}  // namespace

std::vector<std::string> prune_tags(const StreamContext& context, const Record& head, Seconds grace,
                                    bool dry_run) {
  const auto expire = [&](TagTable& table) {
    const double now = wall_time();
    return std::erase_if(table.reserved,
                         [&](auto& each) { return each.second + grace.count() <= now; }) != 0;
  };
  TagTable table;
  try {
    table = newest_tags(context, head.stream);
  } catch (const TrustError& error) {
    // Whoever tags may have a key of their own, which the trainer need not trust.
    context.warn_once(error, "keeping all that was stored for tags");
  }
  if (table.generation == 0) return {};
  const bool has_expired = expire(table);
  if (!dry_run) {
    check_can_write(context, head);
    try {
      if (has_expired) change_tags(context, head, expire);
    } catch (const Error& error) {
      if (!is_full(error)) throw;
    }
    table = settle_tags(context, head.stream);
  }
  std::vector<std::string> keys = unneeded_keys(table, context.store().list(key_names::kObjects));
  if (dry_run) return keys;
  for (const std::string& key : keys) context.store().remove(key);
  return keys;
}

Pruned prune_stream(const StreamContext& context, const Record& head,
                    const RetentionPolicy& retention, bool dry_run) {
  Store& store = context.store();
  std::vector<std::string> keys;
  for (const char* folder : {key_names::kObjects, key_names::kVersions, key_names::kCatalogs}) {
    std::ranges::move(store.list(folder), std::back_inserter(keys));
  }
  std::set<std::string> left(keys.begin(), keys.end());
  const Catalog newest = newest_catalog(context, head.stream);
  RouteFinder routes(context, head, newest);
  History history = routes.read_all();
  // Do not count on an anchor that has gone missing, or that dates from before a rollback.
  for (const StoredLink& link : history.links()) {
    if (!link.is_anchor()) continue;
    const auto is_there = [&](const ObjectRef& object) { return is_stored(store, object); };
    const std::optional<Record>& record = history.records[link.to];
    const bool is_of_lost_version = record && record->version.digest != link.target;
    if (is_of_lost_version || !std::ranges::all_of(link.objects(), is_there))
      history.unusable.insert(link.object.key);
  }
  const uint64_t oldest = plan_oldest(history, retention, head.version.sequence);
  const double now = wall_time();
  const auto change = [&](Catalog& catalog) { return withdraw(catalog, oldest, retention, now); };
  Pruned pruned;
  const auto remove = [&](const std::vector<std::string>& doomed) {
    std::vector<std::string> present;
    std::ranges::copy_if(doomed, std::back_inserter(present),
                         [&](const std::string& key) { return left.erase(key) != 0; });
    std::ranges::copy(present, std::back_inserter(pruned.removed));
    if (dry_run) return;
    parallel_for(present.size(), store.is_local() ? 1 : 8,
                 [&](size_t i, unsigned /*worker*/) { store.remove(present[i]); });
  };
  const auto remove_expired = [&](const Catalog& catalog) {
    std::optional<Record> floor;
    try {
      floor = read_record(context, head.stream, plan_floor(catalog, retention, now));
    } catch (const NotFound&) {
      return;  // A prune with a shorter grace period has already gone further.
    }
    remove(plan_removals(keys, *floor, catalog.generation));
  };

  // A withdrawal has to be written, so on a full disk something must be deleted first: what has
  // expired anyway, or else the records that are being withdrawn.
  Catalog catalog = newest;
  const auto withdraw_unless_full = [&] {
    try {
      catalog = change_catalog(context, head, change);
      return true;
    } catch (const Error& error) {
      if (!is_full(error)) throw;
      return false;
    }
  };
  if (dry_run) {
    change(catalog);
  } else if (!withdraw_unless_full()) {
    remove_expired(catalog);
    if (!withdraw_unless_full()) {
      remove(records_before(keys, oldest));
      catalog = change_catalog(context, head, change);
    }
  }
  pruned.oldest = catalog.oldest();
  remove_expired(catalog);
  std::ranges::move(prune_tags(context, head, retention.grace, dry_run),
                    std::back_inserter(pruned.removed));
  return pruned;
}

Pruned prune(const std::shared_ptr<Store>& store, const Retention& retention,
             const StreamOptions& options, bool dry_run) {
  check_retention(retention);
  const StreamContext context(store, options);
  const Record head = read_head(context);
  const Pruned pruned =
      prune_stream(context, head, resolve_retention(retention, head.retention), dry_run);
  if (!dry_run) read_registry(context.store(), true);
  return pruned;
}

}  // namespace weightpulse
