#include "control/target.h"

#include "base/text.h"
#include "stream/read/route_finder.h"

namespace weightpulse {
namespace {

using nlohmann::json;

SubscriberOptions named_options(const json& settings, const std::string& name, const Warn& warn) {
  SubscriberOptions options = options_for(settings);
  options.name = name;
  options.stream.warn = warn;
  return options;
}

}  // namespace

WatchedStream::WatchedStream(const json& settings, json granted, const std::string& name,
                             const Warn& warn)
    : granted_(std::move(granted)),
      store_(store_for(settings)),
      options_(named_options(settings, name, warn)),
      context_(store_, options_.stream),
      reporter_(store_, options_),
      tracker_(std::in_place, context_, options_.max_age) {}

std::optional<Record> WatchedStream::read_head(
    const std::function<std::optional<Record>(HeadTracker&)>& read) {
  tracker_->set_remedy("restart the server to follow it");
  std::optional<Record> head;
  try {
    head = read(*tracker_);
  } catch (const Conflict&) {
    newest_ = 0;
    head = read(tracker_.emplace(context_, options_.max_age));
  }
  if (head) {
    newest_ = head->version.sequence;
    newest_digest_ = head->version.digest;
    reporter_.note_stream_seen(head->version.time);
  }
  return head;
}

Record WatchedStream::find(const VersionSelector& version, Seconds patience) {
  const std::optional<Record> head = read_head([&](HeadTracker& tracker) {
    return version.sequence ? tracker.wait(*version.sequence - 1, patience)
                            : tracker.current(patience);
  });
  if (!head) {
    if (context_.store().refusal()) throw_empty(context_);
    throw NotFound(concat(context_.store().name(), " does not offer version ",
                          version.sequence.value_or(0), " yet"));
  }
  if (version.is_newest() || version.sequence == head->version.sequence) return *head;
  Record found = RouteFinder(context_, *head).find(version);
  tracker_->note_move(found);
  return found;
}

void WatchedStream::await_news(Seconds timeout) {
  read_head([&](HeadTracker& tracker) { return tracker.wait(newest_, timeout, newest_digest_); });
}

bool Target::asks_the_same(const Target& other) const {
  const auto fields = [](const Target& one) {
    return std::tie(one.stream, one.version.tag, one.version.step, one.version.sequence,
                    one.follows, one.complete, one.digest, one.stream_id);
  };
  return fields(*this) == fields(other);
}

Record Target::resolve() const {
  Record record = stream->find(version, patience);
  if (!stream_id.empty() && record.stream != stream_id)
    throw Conflict("the server reads another stream than the caller does");
  if (!digest.empty() && record.version.digest.hex() != digest) {
    throw Conflict(
        concat("version ", record.version.sequence, " of the server's stream has other weights"));
  }
  return record;
}

}  // namespace weightpulse
