#include "stream/publish/join_audit.h"

#include "stream/format/key_names.h"
#include "stream/read/route_finder.h"

namespace weightpulse {
namespace {

constexpr uint64_t kListedKeysPerCommit = 64;

std::vector<std::string> keys_of(const StoredLink& link) {
  std::vector<std::string> keys;
  for (const ObjectRef& object : link.objects())
    std::ranges::move(object.keys(), std::back_inserter(keys));
  return keys;
}

}  // namespace

std::set<std::string> JoinAudit::list() const {
  std::set<std::string> listed;
  for (const char* folder : {key_names::kObjects, key_names::kVersions})
    std::ranges::move(context_.store().list(folder), std::inserter(listed, listed.end()));
  return listed;
}

/// A listing may lag, so a key that is not listed is also requested directly.
bool JoinAudit::is_there(const std::set<std::string>& listed, const std::string& key) const {
  return listed.contains(key) || context_.store().get(key, {.length = 1});
}

bool JoinAudit::is_in_doubt() {
  if (keys_.empty()) return true;
  if (commits_to_skip_ != 0) {
    --commits_to_skip_;
    return false;
  }
  const std::set<std::string> listed = list();
  commits_to_skip_ = listed.size() / kListedKeysPerCommit;
  return !std::ranges::all_of(keys_, [&](const std::string& key) { return is_there(listed, key); });
}

std::optional<uint64_t> JoinAudit::measure(const Record& next) {
  keys_.clear();
  const std::set<std::string> listed = list();
  const auto is_lost = [&](const StoredLink& link) {
    return !is_start(link) && !std::ranges::all_of(keys_of(link), [&](const std::string& key) {
      return is_there(listed, key);
    });
  };
  RouteFinder routes(context_, next);
  routes.assume_start();
  Route route;
  try {
    for (bool is_whole = false; !is_whole;) {
      route = routes.plan(std::nullopt, next.version);
      const auto lost = std::ranges::find_if(route.links, is_lost);
      is_whole = lost == route.links.end();
      if (!is_whole) routes.avoid(*lost);
    }
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return std::nullopt;
  }
  if (is_start(route.links.front())) {
    // Only a start with a name is one that new workers are meant to have.
    if (routes.history().first_from_start()->has_late_anchor()) return std::nullopt;
    route.links.erase(route.links.begin());
  }
  for (const StoredLink& link : route.links) {
    std::ranges::move(keys_of(link), std::inserter(keys_, keys_.end()));
    const std::string record = key_names::numbered(key_names::kVersions, link.to);
    if (listed.contains(record)) keys_.insert(record);
  }
  if (routes.history().catalog.generation != 0) keys_.insert(key_names::kCatalogHead);
  return route.cost();
}

void JoinAudit::note_commit(const Record& record) {
  if (record.link.from == 0) {
    keys_.clear();
    if (record.has_late_anchor()) return;
  } else if (keys_.empty()) {
    return;
  }
  std::ranges::move(keys_of(record.link), std::inserter(keys_, keys_.end()));
  keys_.insert(key_names::numbered(key_names::kVersions, record.version.sequence));
}

}  // namespace weightpulse
