#include "stream/read/route.h"

#include <algorithm>

namespace weightpulse {

std::vector<StoredLink> History::links() const {
  std::vector<StoredLink> all = catalog.links;
  for (const auto& [sequence, record] : records) {
    if (record) all.push_back(record->link);
  }
  std::erase_if(all, [&](const StoredLink& link) { return link.to < catalog.oldest(); });
  std::erase_if(all, [&](const StoredLink& link) { return unusable.contains(link.object.key); });
  return all;
}

const Record* History::first_from_start() const {
  const auto first = records.find(1);
  if (catalog.oldest() != 1 || first == records.end()) return nullptr;
  const std::optional<Record>& record = first->second;
  return record && record->link.is_from_start() ? &*record : nullptr;
}

uint64_t History::cost(const StoredLink& link) const {
  // Few workers have the first weights as a checkpoint, unless the trainer has named one.
  if (is_start(link)) return first_from_start()->start_from.empty() ? kMaxObjectBytes : 0;
  uint64_t left = link.cost();
  if (at_hand.empty()) return left;
  for (const ObjectRef& object : link.objects()) {
    if (const auto found = at_hand.find(object.key); found != at_hand.end())
      left -= std::min(found->second, object.size);
  }
  return left;
}

uint64_t Route::cost() const {
  uint64_t total = 0;
  for (const StoredLink& link : links) total += link.cost();
  return total;
}

Route plan_sync(const History& history, const std::optional<Digest>& held, const Version& wanted) {
  std::vector<StoredLink> links = history.links();
  const Record* first = history.first_from_start();
  if (first != nullptr && history.has_start)
    links.push_back({.target = first->link.base.value_or(Digest())});
  std::multimap<uint64_t, const StoredLink*> into;
  for (const StoredLink& link : links) into.emplace(link.to, &link);

  // Dijkstra's search. A number alone is no node, since a tag may outlive a rollback of the store.
  using Node = std::pair<uint64_t, std::optional<decltype(Digest::bytes)>>;
  struct Step {
    const StoredLink* link;
    const Step* onward;
  };
  std::multimap<uint64_t, Step> frontier = {{0, {nullptr, nullptr}}};
  std::map<Node, Step> reached;
  while (!frontier.empty()) {
    const auto [cost, step] = *frontier.begin();
    frontier.erase(frontier.begin());
    const uint64_t sequence = step.link != nullptr ? step.link->from : wanted.sequence;
    const std::optional<Digest> digest = step.link != nullptr ? step.link->base : wanted.digest;
    const auto [place, is_new] =
        reached.emplace(Node(sequence, digest ? std::optional(digest->bytes) : std::nullopt), step);
    if (!is_new) continue;
    if (!digest || digest == held) {
      Route route = {Route::kFound};
      for (const Step* next = &step; next->link != nullptr; next = next->onward)
        route.links.push_back(*next->link);
      return route;
    }
    if (sequence >= history.catalog.oldest() && !history.records.contains(sequence)) {
      return {.status = Route::kNeedsRecord, .needed = sequence};
    }
    // The start must be read and encoded, so weights in memory take any other route first.
    const auto take = [&, spent = cost, onward = &place->second](const StoredLink& link) {
      if (link.target == digest && !history.unusable.contains(link.object.key))
        frontier.emplace(spent + (held && is_start(link) ? kMaxObjectBytes : history.cost(link)),
                         Step{&link, onward});
    };
    for (auto [in, end] = into.equal_range(sequence); in != end; ++in) take(*in->second);
    // Tags share a link wherever the weights are the same, whatever the versions' numbers.
    std::ranges::for_each(history.tagged, take);
  }
  return {};
}

}  // namespace weightpulse
