#include <weightpulse/engine_client.h>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "control/routes.h"

namespace weightpulse {
namespace {

using nlohmann::json;

/// A fault that a worker did not know for one of ours is, to the caller, an I/O error.
ErrorKind kind_named(const std::string& name) {
  for (auto kind = ErrorKind::kInvalidArgument; kind <= ErrorKind::kCancelled;
       kind = static_cast<ErrorKind>(static_cast<int>(kind) + 1)) {
    if (to_string(kind) == name) return kind;
  }
  return ErrorKind::kIoError;
}

Synced synced_of(const json& replies) {
  Synced synced;
  const json& version = replies.front().at("info").at("version");
  synced.version = {version.at("sequence"), {}, version.at("step"), version.at("time")};
  if (const json metadata = version.value("metadata", json()); !metadata.is_null())
    synced.version.metadata = metadata.dump();
  Bytes digest = from_hex(version.at("digest").get<std::string>()).value_or(Bytes());
  digest.resize(synced.version.digest.bytes.size());
  std::ranges::copy(digest, synced.version.digest.bytes.begin());
  for (const json& reply : replies) {
    const json& info = reply.at("info");
    if (info.at("version") != version) throw Conflict("the workers have fetched different streams");
    synced.bytes += info.at("bytes").get<uint64_t>();
    synced.patches = std::max(synced.patches, info.at("patches").get<uint64_t>());
    synced.download = std::max(synced.download, Seconds(info.value("download_seconds", 0.0)));
    synced.prepare = std::max(synced.prepare, Seconds(info.value("prepare_seconds", 0.0)));
    synced.from_anchor |= info.at("from_anchor").get<bool>();
    synced.repaired |= info.at("repaired").get<bool>();
  }
  return synced;
}

bool any_says(const json& replies, const char* field) {
  return std::ranges::any_of(replies, [&](const json& reply) { return reply.at(field) == true; });
}

}  // namespace

class EngineClient::Impl {
 public:
  Impl(const std::string& address, EngineClientOptions options)
      : options_(std::move(options)),
        server_(address, options_),
        settings_(is_nested_too_deeply(options_.settings)
                      ? json()
                      : json::parse(options_.settings, nullptr, false)) {
    if (!settings_.is_object()) throw InvalidArgument("the workers' settings are no JSON object");
  }

  /// Runs `work` with the routes of whichever engine answers now.
  template <typename Work>
  auto with_routes(const Work& work) {
    const auto lock = busy_.acquire();
    try {
      routes_ = EngineRoutes::of(server_);
      return work(*routes_);
    } catch (const json::exception& error) {
      throw IoError(concat(server_.name(), " gave an unexpected reply: ", error.what()));
    }
  }

  ServerUpdate update(uint64_t sequence, bool complete, const std::optional<Digest>& digest) {
    // How long a relay or a cache may take to show a version.
    constexpr Seconds kVersionWait{60};
    json order = {{"settings", settings_},
                  {"sequence", sequence},
                  {"complete", complete},
                  {"wait", std::min(kVersionWait, options_.timeout / 2).count()}};
    if (digest) order["digest"] = digest->hex();
    const std::string reported = routes_->weight_version();
    if (reported != kUnproved && !parse_number(reported)) routes_->check_adapter();
    ServerUpdate done;
    try {
      const std::optional<Error> failure = attempt(order, done);
      if (!failure) return done;
      if (failure->kind() != ErrorKind::kUnsupportedFormat) {
        if (options_.warn) options_.warn(concat(failure->what(), "; loading every tensor"));
        order["complete"] = true;
        const std::optional<Error> again = attempt(order, done);
        if (!again) return done;
        give_up(*again);
      }
      give_up(*failure);
    } catch (const Error& error) {
      if (!is_paused_) throw;
      throw_error(error.kind(),
                  concat(error.what(), "; the server stays paused until an update succeeds"));
    }
  }

 private:
  /// Returns what went wrong once the weights had been touched, and throws anything else.
  std::optional<Error> attempt(json order, ServerUpdate& done) {
    order["id"] = to_hex(random_bytes(8));
    const json fetched = await(order);
    routes_->check(fetched);
    done.synced = synced_of(fetched);
    done.was_complete = any_says(fetched, "is_complete");
    const std::string label = concat(done.synced.version.sequence);
    std::optional<Error> failure;
    const auto commit = [&] {
      try {
        ask("commit", order);
      } catch (const Error& error) {
        failure = error;
      }
      routes_->set_weight_version(failure ? kUnproved : label);
    };
    if (any_says(fetched, "writes")) {
      const InterruptScope uninterrupted({});
      const auto started = Clock::now();
      is_paused_ = true;
      routes_->pause(commit);
      if (failure) return failure;
      routes_->resume();
      done.pause += Clock::now() - started;
    } else {
      commit();
      if (failure) return failure;
      routes_->resume();  // An earlier client may have been killed before it could.
    }
    is_paused_ = false;

    order["prove"] = true;
    try {
      const json proof = await(order).front().at("proof");
      done.proof = {proof.at("proved"), proof.at("reloaded"), proof.at("unused")};
      return std::nullopt;
    } catch (const BaseMismatch& error) {
      return error;
    }
  }

  [[noreturn]] void give_up(const Error& failure) {
    if (!std::exchange(is_paused_, true)) routes_->pause([] {});
    throw_error(failure.kind(), failure.what());
  }

  json ask(const std::string& method, const json& order) {
    json replies = routes_->ask_workers(method, order);
    if (replies.empty()) throw IoError(concat("no worker of ", server_.name(), " answered"));
    for (const json& reply : replies) {
      if (reply.contains("error"))
        throw_error(kind_named(reply.at("kind")),
                    concat(server_.name(), ": ", printable(reply["error"].get<std::string>())));
    }
    return replies;
  }

  /// The workers work in the background, and are asked until all have ended.
  json await(const json& order) {
    const auto deadline = deadline_after(options_.timeout);
    for (Backoff backoff(Seconds(0.01), Seconds(0.1));; pause_for(backoff.next())) {
      json replies;
      try {
        replies = ask("fetch", order);
      } catch (const BaseMismatch&) {
        routes_->set_weight_version(kUnproved);
        throw;
      }
      if (std::ranges::all_of(replies, [](const json& reply) { return reply.at("ready") == true; }))
        return replies;
      if (Clock::now() > deadline)
        throw IoError(concat(server_.name(), " did not have version ", order.at("sequence"),
                             " ready in time"));
    }
  }

  static constexpr const char* kUnproved = "unproved";

  const EngineClientOptions options_;
  JsonServer server_;
  const json settings_;
  Mutex busy_;  ///< Guards the rest.
  std::unique_ptr<EngineRoutes> routes_;
  bool is_paused_ = false;
};

EngineClient::EngineClient(const std::string& address, EngineClientOptions options)
    : impl_(std::make_shared<Impl>(address, std::move(options))) {}

ServerUpdate EngineClient::update(uint64_t sequence, bool complete,
                                  const std::optional<Digest>& digest) {
  return impl_->with_routes(
      [&](EngineRoutes& /*routes*/) { return impl_->update(sequence, complete, digest); });
}

std::string EngineClient::weight_version() {
  return impl_->with_routes([](EngineRoutes& routes) { return routes.weight_version(); });
}

}  // namespace weightpulse
