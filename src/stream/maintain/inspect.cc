#include <weightpulse/fleet.h>

#include "base/clock.h"
#include "stream/format/attachments.h"
#include "stream/format/download.h"
#include "stream/log/tags.h"
#include "stream/read/rebuilt.h"
#include "stream/read/retry.h"

namespace weightpulse {
namespace {

StreamInfo describe(const StreamContext& context, const Record& head, RouteFinder& routes,
                    const std::vector<Record>& tags) {
  StreamInfo info = {.id = head.stream,
                     .tensors = read_schema(context, head),
                     .dense_bytes = head.dense_bytes,
                     .is_signed = head.is_signed,
                     .is_encrypted = context.keyring().encrypts()};
  const History& history = routes.read_all();
  for (const auto& [sequence, record] : history.records) {
    if (record) info.versions.push_back(record->version);
  }
  for (const StoredLink& link : history.links()) {
    if (!link.is_from_start()) info.links.push_back(link.summary());
  }
  if (const Record* first = history.first_from_start()) info.start_from = first->start_from;
  routes.assume_start();
  std::ranges::sort(info.links, {},
                    [](const Link& link) { return std::pair(link.end, link.start); });
  for (const StoredLink& link : routes.plan(std::nullopt, head.version).links)
    info.join_bytes += link.bytes();
  for (const Record& tag : tags) info.tags[tag.tag] = tag.version;
  return info;
}

}  // namespace

StreamInfo inspect(const std::shared_ptr<Store>& store, const StreamOptions& options) {
  const StreamContext context(store, options);
  const Record head = read_head(context);
  RouteFinder routes(context, head);
  return describe(context, head, routes, read_tags(context, head.stream, false));
}

StreamInfo verify(const std::shared_ptr<Store>& store, const StreamOptions& options) {
  const StreamContext context(store, options);
  const Record head = read_head(context);
  if (read_record(context, head.stream, head.version.sequence).hash != head.hash) {
    throw CorruptData("the head of " + store->name() + " differs from the record that it copies");
  }
  // Faults that other readers would work around are errors here.
  RouteFinder routes(context, head, read_catalog_strictly(context, head.stream));
  const History& history = routes.read_all();
  routes.throw_any_fault();

  std::map<std::string, ObjectRef> objects;
  for (const StoredLink& link : history.links()) {
    for (const ObjectRef& object : link.objects()) objects[object.key] = object;
  }
  for (const auto& [sequence, record] : history.records) {
    if (!record) continue;
    for (const ObjectRef& object : record->attachments()) objects[object.key] = object;
  }
  const std::vector<Record> tags = read_tags(context, head.stream, true);
  for (const Record& tag : tags) {
    for (const ObjectRef& object : tag.objects()) objects[object.key] = object;
  }
  for (const auto& [key, object] : objects) download(context, object);
  const Rebuilt newest(routes, head.version);
  routes.throw_any_fault();
  check_rebuilt(scan(newest.source(), options.execution, "verifying"), head.version);
  return describe(context, head, routes, tags);
}

void watch_status(const std::shared_ptr<Store>& store, const StreamOptions& options,
                  const std::function<void(const StreamStatus&)>& show) {
  repeat_forever(StreamContext(store, options), [&](Seconds /*wait*/) {
    show(status(store, options));
    pause_for(Seconds(2));
  });
}

}  // namespace weightpulse
