#include "stream/read/route.h"

#include <algorithm>

namespace weightpulse {

std::vector<StoredLink> History::links() const {
  std::vector<StoredLink> all = catalog.links;
  for (const auto& [sequence, record] : records) {
    if (record) all.push_back(record->link);
  }
  std::erase_if(all, [&](const StoredLink& link) { return link.to < catalog.oldest(); });
  all.insert(all.end(), tagged.begin(), tagged.end());
  std::erase_if(all, [&](const StoredLink& link) { return unusable.contains(link.object.key); });
  return all;
}

uint64_t History::cost(const StoredLink& link) const {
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
  const std::vector<StoredLink> links = history.links();
  std::multimap<uint64_t, const StoredLink*> into;
  for (const StoredLink& link : links) into.emplace(link.to, &link);

  // Dijkstra's search. Sequence 0 stands for holding nothing.
  std::multimap<uint64_t, const StoredLink*> frontier = {{0, nullptr}};
  std::map<uint64_t, const StoredLink*> onward;
  while (auto nearest = frontier.empty() ? decltype(frontier)::node_type()
                                         : frontier.extract(frontier.begin())) {
    const StoredLink* next = nearest.mapped();
    const uint64_t sequence = next != nullptr ? next->from : wanted.sequence;
    const Digest& digest = next != nullptr ? next->base : wanted.digest;
    if (!onward.emplace(sequence, next).second) continue;
    if (sequence == 0 || digest == held) {
      Route route = {Route::kFound};
      for (; next != nullptr; next = onward[next->to]) route.links.push_back(*next);
      return route;
    }
    if (sequence >= history.catalog.oldest() && !history.records.contains(sequence)) {
      return {.status = Route::kNeedsRecord, .needed = sequence};
    }
    for (auto [in, end] = into.equal_range(sequence); in != end; ++in) {
      if (in->second->target == digest)
        frontier.emplace(nearest.key() + history.cost(*in->second), in->second);
    }
  }
  return {};
}

}  // namespace weightpulse
