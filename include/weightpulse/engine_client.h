#pragma once

#include <weightpulse/placement.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct EngineClientOptions {
  /// The settings of the server's workers, as the JSON that WEIGHTPULSE_WORKER takes: the stream's
  /// "url" as the workers reach it, and any "host_copy", "trust" or "secret".
  std::string settings = "{}";
  /// Sent with each request as a bearer token.
  std::string api_key = {};
  /// The time limit for the download, and for each request.
  Seconds timeout{1800};
  std::function<void(const std::string&)> warn = {};
};

/// How a server reached a version.
struct ServerUpdate {
  Synced synced;
  Seconds pause{0};           ///< From the request to pause until the server had resumed.
  bool was_complete = false;  ///< The server loaded every tensor, and not only the changes.
  Proof proof;                ///< The proof of the server's memory after the update.
};

/// Walks a vLLM or SGLang server that has weightpulse's adapter through updates.
class EngineClient {
 public:
  explicit EngineClient(const std::string& address, EngineClientOptions options = {});

  /// The server downloads and proves the version while still serving, pauses to clear its caches
  /// and write, and then proves its memory again. If the download fails, the server keeps serving
  /// its last version. If writing fails twice, the server stays paused until a call succeeds.
  /// `version` must have a field set. `complete` has the server load every tensor. With a `digest`,
  /// a version with other weights is a Conflict.
  ServerUpdate update(const VersionSelector& version, bool complete = false,
                      const std::optional<Digest>& digest = {});
  /// The weight version that the server reports: after an update, the sequence number.
  std::string weight_version();

 private:
  class Impl;
  friend struct Internal;
  explicit EngineClient(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<Impl> impl_;
};

struct ServersOptions {
  VersionSelector version = {};
  /// Keeps updating until interrupted, despite errors of servers and transient errors of the store.
  /// A server that reports another version, as after a restart, is updated again.
  bool follow = false;
  bool complete = false;
  /// Called from any thread.
  std::function<void(const std::string& address, const ServerUpdate&)> updated = {};
  EngineClientOptions client = {};
  SubscriberOptions subscriber = {};
};

/// Updates all the servers concurrently; no server waits for another. Without `options.follow`,
/// throws the first server's failure once all the updates have ended.
void update_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& addresses,
                    const ServersOptions& options);

#pragma GCC visibility pop

}  // namespace weightpulse
