#include "control/engines.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

namespace weightpulse {
namespace {

using nlohmann::json;

bool any_says(const json& replies, const char* field) {
  return std::ranges::any_of(replies, [&](const json& reply) { return reply.value(field, false); });
}

Seconds longest(const json& replies, const char* field) {
  double seconds = 0;
  for (const json& reply : replies) seconds = std::max(seconds, reply.at(field).get<double>());
  return Seconds(seconds);
}

void throw_first_error(const json& replies) {
  for (const json& reply : replies) throw_any_error(reply);
}

/// Each poll costs the engines a moment between two steps.
Backoff polling() { return {Seconds(0.01), Seconds(0.1)}; }

Synced sum_of(const Version& version, const json& replies) {
  Synced sum = {version};
  for (const json& reply : replies) {
    const Synced own = synced_in(reply.at("info"));
    sum.bytes += own.bytes;
    sum.patches = std::max(sum.patches, own.patches);
    sum.download = std::max(sum.download, own.download);
    sum.prepare = std::max(sum.prepare, own.prepare);
    sum.from_anchor |= own.from_anchor;
    sum.repaired |= own.repaired;
  }
  return sum;
}

/// One rank gives the proof of all, and replies come in any order.
Proof proof_among(const json& replies) {
  for (const json& reply : replies) {
    if (reply.contains("proof")) return proof_in(reply["proof"]);
  }
  throw IoError("no engine gave a proof");
}

}  // namespace

ServerUpdate Engines::update(Order order) const {
  for (bool is_retry = false;;) {
    bool has_failed_to_write = false;
    try {
      if (std::optional<ServerUpdate> done = attempt(order, has_failed_to_write)) return *done;
    } catch (const json::exception& error) {
      throw IoError(concat("the engine gave an unexpected reply: ", error.what()));
    } catch (const Error& error) {
      if (!has_failed_to_write) throw;
      hold();
      if (is_retry || error.kind() == ErrorKind::kUnsupportedFormat) {
        throw_error(error.kind(),
                    concat(error.what(), "; the server stays paused until an update succeeds"));
      }
      options_.warn(concat(error.what(), "; loading every tensor"));
      order.complete = is_retry = true;
    }
  }
}

std::optional<ServerUpdate> Engines::attempt(Order& order, bool& has_failed_to_write) const {
  json request = {{"id", to_hex(random_bytes(8))},
                  {"settings", order.settings},
                  {"digest", order.version.digest.hex()},
                  {"complete", order.complete}};
  request.update(order.tag ? json{{"tag", *order.tag}}
                           : json{{"sequence", order.version.sequence}});
  const json fetched = await(request);
  if (order.has_unreadable_memory && !order.complete && any_says(fetched, "was_overwritten")) {
    order.complete = true;
    return std::nullopt;
  }
  ServerUpdate done = {.synced = sum_of(order.version, fetched),
                       .was_complete = any_says(fetched, "is_complete")};
  check_interrupt();

  const InterruptScope uninterrupted({});
  events_.writing();
  const json committed = ask("commit", {{"id", request["id"]},
                                        {"digest", request["digest"]},
                                        {"label", concat(order.version.sequence)},
                                        {"writes", any_says(fetched, "writes")},
                                        {"keeps_kv", order.keeps_kv && !done.synced.repaired}});
  if (any_says(committed, "is_stale")) return std::nullopt;
  has_failed_to_write = any_says(committed, "is_unproved");
  throw_first_error(committed);
  request["prove"] = true;
  try {
    done.proof = proof_among(await(request));
  } catch (const Error& error) {
    has_failed_to_write = error.kind() == ErrorKind::kBaseMismatch;
    events_.unproved();
    throw;
  }
  // The first fetch traces the model between two steps, which stops generation too.
  done.pause = done.synced.pause = await_pause() + longest(fetched, "engine_seconds");
  return done;
}

bool Engines::is_held() const {
  const json replies = ask("state", json::object());
  throw_first_error(replies);
  return any_says(replies, "is_held");
}

json Engines::ask(const std::string& method, const json& request) const {
  json replies = json::parse(options_.ask_engines(method, text_of(request)));
  if (replies.empty()) throw IoError("no engine answered");
  return replies;
}

json Engines::await(const json& request) const {
  bool has_held = false;
  for (Backoff backoff = polling();; pause_for(backoff.next())) {
    json replies = ask("fetch", request);
    if (!has_held && any_says(replies, "is_unproved")) {
      hold();
      has_held = true;
    }
    throw_first_error(replies);
    if (std::ranges::all_of(replies, [](const json& reply) { return reply.at("ready") == true; }))
      return replies;
  }
}

Seconds Engines::await_pause() const {
  for (Backoff backoff = polling();; pause_for(backoff.next())) {
    const json replies = ask("state", json::object());
    throw_first_error(replies);
    if (!any_says(replies, "is_pausing")) return longest(replies, "pause");
  }
}

void Engines::hold() const {
  events_.unproved();
  throw_first_error(ask("hold", json::object()));
}

}  // namespace weightpulse
