#include "stream/plan.h"

#include <weightpulse/error.h>

#include <algorithm>

#include "stream/layout.h"

namespace weightpulse {
namespace {

/// Joining may cost `share` of the dense size. Where patches are large, an anchor that often would
/// cost more than it saves, so joining may always cost about an anchor and eight patches.
bool anchor_due(const Record& record, uint64_t join_bytes, double share) {
  const auto dense = static_cast<double>(record.dense_bytes);
  const auto patch = static_cast<double>(record.edge.cost());
  return record.edge.from != 0 &&
         static_cast<double>(join_bytes) > std::max(share * dense, 0.7 * dense + 8 * patch);
}

}  // namespace

std::vector<Edge> History::edges() const {
  std::vector<Edge> all = catalog.shortcuts;
  for (const auto& [sequence, record] : records) {
    if (record) all.push_back(record->edge);
  }
  std::erase_if(all, [&](const Edge& edge) {
    return edge.to < catalog.oldest() || unusable.contains(edge.object.key);
  });
  return all;
}

uint64_t Route::cost() const {
  uint64_t total = 0;
  for (const Edge& edge : edges) total += edge.cost();
  return total;
}

Route plan_sync(const History& history, const std::optional<Digest>& held, const Version& wanted) {
  const std::vector<Edge> edges = history.edges();
  std::multimap<uint64_t, const Edge*> into;
  for (const Edge& edge : edges) into.emplace(edge.to, &edge);

  // Dijkstra's search. Sequence 0 stands for holding nothing.
  std::multimap<uint64_t, const Edge*> frontier = {{0, nullptr}};
  std::map<uint64_t, const Edge*> onward;
  while (auto nearest = frontier.empty() ? decltype(frontier)::node_type()
                                         : frontier.extract(frontier.begin())) {
    const Edge* next = nearest.mapped();
    const uint64_t sequence = next != nullptr ? next->from : wanted.sequence;
    const Digest& digest = next != nullptr ? next->base : wanted.digest;
    if (!onward.emplace(sequence, next).second) continue;
    if (sequence == 0 || digest == held) {
      Route route = {Route::kFound};
      for (; next != nullptr; next = onward[next->to]) route.edges.push_back(*next);
      return route;
    }
    if (sequence >= history.catalog.oldest() && !history.records.contains(sequence)) {
      return {.status = Route::kNeedsRecord, .needed = sequence};
    }
    for (auto [in, end] = into.equal_range(sequence); in != end; ++in) {
      if (in->second->target == digest)
        frontier.emplace(nearest.key() + in->second->cost(), in->second);
    }
  }
  return {};
}

bool publisher_anchor_due(const Record& record, uint64_t join_bytes) {
  return anchor_due(record, join_bytes, 1.4);
}
bool merge_anchor_due(const Record& record, uint64_t join_bytes) {
  return anchor_due(record, join_bytes, 0.8);
}

std::vector<Link> plan_merge(const History& history, std::span<const uint64_t> spans,
                             uint64_t newest) {
  std::set<std::pair<uint64_t, uint64_t>> present;
  std::set<uint64_t> restarts;
  for (const Edge& edge : history.edges()) present.emplace(edge.from, edge.to);
  // The tensors may change at a version that was published as an anchor.
  for (const auto& [sequence, record] : history.records) {
    if (!record || record->edge.from == 0) restarts.insert(sequence);
  }
  std::vector<Link> links;
  for (const uint64_t span : std::set(spans.begin(), spans.end())) {
    if (span < 2) throw InvalidArgument("a merged patch must span at least 2 versions");
    if (span >= newest) break;
    const uint64_t skipped = (history.catalog.oldest() - 1 + span - 1) / span;
    for (uint64_t from = 1 + skipped * span; from + span <= newest; from += span) {
      const bool broken = restarts.upper_bound(from) != restarts.upper_bound(from + span);
      if (!broken && !present.contains({from, from + span})) links.push_back({from, from + span});
    }
  }
  return links;
}

void check_retention(const Retention& retention) {
  if (retention.versions == 0 || retention.anchors == 0 || !(retention.grace >= Seconds(0))) {
    throw InvalidArgument(
        "retention needs at least one version, one anchor, and a grace period of 0 s or more");
  }
}

uint64_t plan_oldest(const History& history, const Retention& retention, uint64_t newest) {
  std::set<uint64_t, std::greater<>> anchors;
  for (const Edge& edge : history.edges()) {
    if (edge.from == 0 && edge.to <= newest) anchors.insert(edge.to);
  }
  uint64_t count = 0;
  for (const uint64_t anchor : anchors) {
    if (++count >= retention.anchors && newest - anchor + 1 >= retention.versions) return anchor;
  }
  return history.catalog.oldest();
}

uint64_t plan_floor(const Catalog& catalog, const Retention& retention, double now) {
  uint64_t floor = 1;
  for (const auto& [oldest, time] : catalog.withdrawals) {
    if (time + retention.grace.count() <= now) floor = oldest;
  }
  return floor;
}

bool withdraw(Catalog& catalog, uint64_t oldest, const Retention& retention, double now) {
  if (oldest <= catalog.oldest()) return false;
  catalog.withdrawals.push_back({oldest, now});
  const uint64_t floor = plan_floor(catalog, retention, now);
  std::erase_if(catalog.withdrawals,
                [&](const auto& withdrawal) { return withdrawal.oldest < floor; });
  std::erase_if(catalog.shortcuts,
                [&](const Edge& edge) { return (edge.from != 0 ? edge.from : edge.to) < oldest; });
  return true;
}

std::vector<std::string> plan_removals(const std::vector<std::string>& keys, const Record& floor,
                                       uint64_t generation) {
  // A writer that has just read a generation must still find the next one taken.
  constexpr uint64_t kKeptGenerations = 16;
  std::vector<std::string> removals;
  for (const std::string& key : keys) {
    const std::optional<uint64_t> number = layout::number_of(key);
    // A version inherits attachments only from the one before, so the floor has all that live on.
    if (!number || key.starts_with(floor.tensors.object.key) ||
        (floor.files && key.starts_with(floor.files->object.key)))
      continue;
    if (key.starts_with(layout::kCatalogs) ? *number + kKeptGenerations <= generation
                                           : *number < floor.version.sequence) {
      removals.push_back(key);
    }
  }
  return removals;
}

}  // namespace weightpulse
