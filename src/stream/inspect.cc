#include <weightpulse/stream.h>

#include "stream/attachments.h"
#include "stream/objects.h"
#include "stream/rebuilt.h"

namespace weightpulse {
namespace {

StreamInfo describe(const Ledger& ledger, const Record& head, Navigator& navigator) {
  StreamInfo info = {.id = head.stream,
                     .tensors = read_schema(ledger, head),
                     .dense_bytes = head.dense_bytes,
                     .is_signed = head.is_signed,
                     .is_encrypted = ledger.keys().encrypts()};
  const History& history = navigator.read_all();
  for (const auto& [sequence, record] : history.records) {
    if (record) info.versions.push_back(record->version);
  }
  for (const Edge& edge : history.edges()) info.links.push_back(edge.link());
  std::ranges::sort(info.links, {},
                    [](const Link& link) { return std::pair(link.end, link.start); });
  for (const Edge& edge : navigator.plan(std::nullopt, head.version).edges)
    info.join_bytes += edge.bytes();
  return info;
}

}  // namespace

StreamInfo inspect(const std::shared_ptr<Store>& store, const StreamOptions& options) {
  const Ledger ledger(store, options);
  const Record head = ledger.head();
  Navigator navigator(ledger, head);
  return describe(ledger, head, navigator);
}

StreamInfo verify(const std::shared_ptr<Store>& store, const StreamOptions& options) {
  // What others would work around is a finding here.
  StreamOptions strict = options;
  strict.warn = [](const std::string& message) {
    throw CorruptData(message.substr(0, message.rfind(';')));
  };
  const Ledger ledger(store, strict);
  const Record head = ledger.head();
  if (ledger.record(head.stream, head.version.sequence).hash != head.hash) {
    throw CorruptData("the head of " + store->name() + " differs from the record that it copies");
  }
  Navigator navigator(ledger, head);
  const History& history = navigator.read_all();
  navigator.throw_any_fault();

  std::map<std::string, ObjectRef> objects;
  for (const Edge& edge : history.edges()) {
    for (const ObjectRef& object : edge.objects()) objects[object.key] = object;
  }
  for (const auto& [sequence, record] : history.records) {
    if (!record) continue;
    objects[record->tensors.object.key] = record->tensors.object;
    if (record->files) objects[record->files->object.key] = record->files->object;
  }
  for (const auto& [key, object] : objects) {
    if (const auto fault = download(ledger, {&object, 1}).front().fault)
      std::rethrow_exception(fault);
  }
  const Rebuilt newest(navigator, head.version);
  check_rebuilt(scan(newest.source(), options.execution, "verifying"), head.version);
  return describe(ledger, head, navigator);
}

}  // namespace weightpulse
