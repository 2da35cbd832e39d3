#include "base/backoff.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "control/routes.h"

namespace weightpulse {
namespace {

using nlohmann::json;

/// The kind of error that a worker's reply names. An unknown name counts as an I/O error.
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
  /// With `ask_worker`, the client runs inside a worker, and has no `address`.
  Impl(const std::string& address, Internal::AskWorker ask_worker, EngineClientOptions options)
      : options_(std::move(options)),
        ask_worker_(std::move(ask_worker)),
        settings_(is_nested_too_deeply(options_.settings)
                      ? json()
                      : json::parse(options_.settings, nullptr, false)) {
    if (!settings_.is_object()) throw InvalidArgument("the workers' settings are no JSON object");
    if (!ask_worker_) name_ = server_.emplace(address, options_).name();
  }

  /// Runs `work` with the routes of whichever engine answers now.
  template <typename Work>
  auto with_routes(const Work& work) {
    const auto lock = busy_.acquire();
    try {
      routes_ = server_ ? EngineRoutes::of(*server_) : EngineRoutes::in_worker(ask_worker_);
      return work(*routes_);
    } catch (const json::exception& error) {
      throw IoError(concat(name_, " gave an unexpected reply: ", error.what()));
    }
  }

  json request_for(const VersionSelector& version, bool complete,
                   const std::optional<Digest>& digest) const {
    // A relay or a cache may show a version late, so workers wait for it. A client inside a worker
    // blocks that worker meanwhile, so its wait is shorter.
    const Seconds version_wait(server_ ? 60 : 2);
    version.check();
    if (version.is_newest()) throw InvalidArgument("name a sequence number, a step or a tag");
    json worker_request = {{"settings", settings_},
                           {"complete", complete},
                           {"wait", std::min(version_wait, options_.timeout / 2).count()}};
    if (version.tag) worker_request["tag"] = *version.tag;
    if (version.step) worker_request["step"] = *version.step;
    if (version.sequence) worker_request["sequence"] = *version.sequence;
    if (digest) worker_request["digest"] = digest->hex();
    return worker_request;
  }

  void prefetch(const json& worker_request) { await(worker_request); }

  ServerUpdate update(json worker_request) {
    const std::string reported = routes_->weight_version();
    if (reported != kUnproved && !parse_number(reported)) routes_->check_adapter();
    ServerUpdate done;
    try {
      const std::optional<Error> failure = attempt(worker_request, done);
      if (!failure) return done;
      if (failure->kind() != ErrorKind::kUnsupportedFormat) {
        if (options_.warn) options_.warn(concat(failure->what(), "; loading every tensor"));
        worker_request["complete"] = true;
        const std::optional<Error> again = attempt(worker_request, done);
        if (!again) return done;
        give_up(*again);
      }
      give_up(*failure);
    } catch (const Error& error) {
      if (!is_paused_ || !server_) throw;
      throw_error(error.kind(),
                  concat(error.what(), "; the server stays paused until an update succeeds"));
    }
  }

 private:
  /// Fetches, commits and proves one update. Returns the error if the commit fails or the proof
  /// finds wrong weights, since the weights may have been written by then. Throws any other error.
  std::optional<Error> attempt(json worker_request, ServerUpdate& done) {
    // Clients inside the workers cannot agree on an id, and must find what `prefetch` fetched.
    if (server_) worker_request["id"] = to_hex(random_bytes(8));
    const json fetched = await(worker_request);
    routes_->check(fetched);
    done.synced = synced_of(fetched);
    done.was_complete = any_says(fetched, "is_complete");
    const std::string label = concat(done.synced.version.sequence);
    std::optional<Error> failure;
    const auto commit = [&] {
      try {
        ask("commit", worker_request);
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
      routes_->resume();  // An earlier client may have been killed before it resumed.
    }
    is_paused_ = false;

    worker_request["prove"] = true;
    try {
      const json reply = await(worker_request).front();
      // A failed proof is an error on every rank, but only rank 0 lists what was proved.
      if (!server_) return std::nullopt;
      const json& proof = reply.at("proof");
      done.proof = {proof.at("proved"), proof.at("reloaded"), proof.at("unused"),
                    proof.value("frozen", std::vector<std::string>())};
      return std::nullopt;
    } catch (const BaseMismatch& error) {
      return error;
    }
  }

  [[noreturn]] void give_up(const Error& failure) {
    if (!std::exchange(is_paused_, true)) routes_->pause([] {});
    throw_error(failure.kind(), failure.what());
  }

  json ask(const std::string& method, const json& worker_request) {
    json replies = routes_->ask_workers(method, worker_request);
    if (replies.empty()) throw IoError(concat("no worker of ", name_, " answered"));
    for (const json& reply : replies) {
      if (reply.contains("error"))
        throw_error(kind_named(reply.at("kind")),
                    concat(name_, ": ", printable(reply["error"].get<std::string>())));
    }
    return replies;
  }

  /// Workers fetch and prove in the background, so this polls until every worker is ready.
  json await(const json& worker_request) {
    const auto deadline = deadline_after(options_.timeout);
    const Seconds longest_pause(server_ ? 0.1 : 0.005);
    for (Backoff backoff(longest_pause / 10, longest_pause);; pause_for(backoff.next())) {
      json replies;
      try {
        replies = ask("fetch", worker_request);
      } catch (const BaseMismatch&) {
        routes_->set_weight_version(kUnproved);
        throw;
      }
      if (std::ranges::all_of(replies, [](const json& reply) { return reply.at("ready") == true; }))
        return replies;
      if (Clock::now() > deadline)
        throw IoError(concat(name_, " did not have the version ready in time"));
    }
  }

  static constexpr const char* kUnproved = "unproved";

  const EngineClientOptions options_;
  const Internal::AskWorker ask_worker_;
  std::optional<JsonServer> server_;
  std::string name_ = "the worker";
  const json settings_;
  Mutex busy_;  ///< Guards the members below.
  std::unique_ptr<EngineRoutes> routes_;
  bool is_paused_ = false;
};

EngineClient::EngineClient(const std::string& address, EngineClientOptions options)
    : impl_(std::make_shared<Impl>(address, nullptr, std::move(options))) {}

EngineClient Internal::client_in_worker(AskWorker ask, EngineClientOptions options) {
  return EngineClient(std::make_shared<EngineClient::Impl>("", std::move(ask), std::move(options)));
}

ServerUpdate EngineClient::update(const VersionSelector& version, bool complete,
                                  const std::optional<Digest>& digest) {
  const json worker_request = impl_->request_for(version, complete, digest);
  return impl_->with_routes(
      [&](EngineRoutes& /*routes*/) { return impl_->update(worker_request); });
}

void Internal::prefetch(EngineClient& client, const VersionSelector& version, bool complete,
                        const std::optional<Digest>& digest) {
  const json worker_request = client.impl_->request_for(version, complete, digest);
  client.impl_->with_routes(
      [&](EngineRoutes& /*routes*/) { client.impl_->prefetch(worker_request); });
}

std::string EngineClient::weight_version() {
  return impl_->with_routes([](EngineRoutes& routes) { return routes.weight_version(); });
}

}  // namespace weightpulse
