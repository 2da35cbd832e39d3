#include "stream/maintain/retention.h"

#include <weightpulse/error.h>

#include "stream/format/key_names.h"

namespace weightpulse {

void check_retention(const Retention& retention) {
  if (retention.versions == 0U || retention.anchors == 0U ||
      !(retention.grace.value_or(Seconds(0)) >= Seconds(0))) {
    throw InvalidArgument(
        "retention needs at least one version, one anchor, and a grace period of 0 s or more");
  }
}

RetentionPolicy resolve_retention(const Retention& given, const RetentionPolicy& remembered) {
  return {given.versions.value_or(remembered.versions), given.anchors.value_or(remembered.anchors),
          given.grace.value_or(remembered.grace)};
}

uint64_t plan_oldest(const History& history, const RetentionPolicy& retention, uint64_t newest) {
  std::set<uint64_t, std::greater<>> anchors;
  for (const StoredLink& link : history.links()) {
    if (link.is_anchor() && link.to <= newest) anchors.insert(link.to);
  }
  uint64_t count = 0;
  for (const uint64_t anchor : anchors) {
    if (++count >= retention.anchors && newest - anchor + 1 >= retention.versions) return anchor;
  }
  return history.catalog.oldest();
}

uint64_t plan_floor(const Catalog& catalog, const RetentionPolicy& retention, double now) {
  uint64_t floor = 1;
  for (const auto& [oldest, time] : catalog.withdrawals) {
    if (time + retention.grace.count() <= now) floor = oldest;
  }
  return floor;
}

bool withdraw(Catalog& catalog, uint64_t oldest, const RetentionPolicy& retention, double now) {
  if (oldest <= catalog.oldest()) return false;
  catalog.withdrawals.push_back({oldest, now});
  const uint64_t floor = plan_floor(catalog, retention, now);
  std::erase_if(catalog.withdrawals,
                [&](const auto& withdrawal) { return withdrawal.oldest < floor; });
  std::erase_if(catalog.links, [&](const StoredLink& link) {
    return (link.from != 0 ? link.from : link.to) < oldest;
  });
  return true;
}

std::vector<std::string> plan_removals(const std::vector<std::string>& keys, const Record& floor,
                                       uint64_t generation) {
  std::vector<std::string> removals;
  const std::vector<ObjectRef> kept = floor.attachments();
  for (const std::string& key : keys) {
    const std::optional<uint64_t> number = key_names::number_of(key);
    // A version inherits attachments only from its predecessor, so the floor's record names every
    // older attachment that is still in use.
    if (!number || std::ranges::any_of(
                       kept, [&](const ObjectRef& object) { return key.starts_with(object.key); }))
      continue;
    if (key.starts_with(key_names::kCatalogs) ? *number + key_names::kKeptGenerations <= generation
                                              : *number < floor.version.sequence) {
      removals.push_back(key);
    }
  }
  return removals;
}

}  // namespace weightpulse
