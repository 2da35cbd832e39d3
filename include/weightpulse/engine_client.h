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
  /// For the download, and for each request.
  Seconds timeout{1800};
  std::function<void(const std::string&)> warn = {};
};

/// How a server reached a version.
struct ServerUpdate {
  Synced synced;
  Seconds pause{0};           ///< From the request to pause until it had resumed.
  bool was_complete = false;  ///< It loaded every tensor, and not only the changes.
  Proof proof;                ///< Of its memory after the update.
};

/// Walks a vLLM or SGLang server that has weightpulse's adapter through updates.
class EngineClient {
 public:
  explicit EngineClient(const std::string& address, EngineClientOptions options = {});

  /// Has the server download and prove the version while it serves, pauses it to clear its caches
  /// and write, and has it prove its memory again. If the download fails, it goes on with its last
  /// version. If writing fails twice, it stays paused until a call succeeds.
  /// `version` must have a field set. `complete` has the server load every tensor. With a `digest`,
  /// a version with other weights is a Conflict.
  ServerUpdate update(const VersionSelector& version, bool complete = false,
                      const std::optional<Digest>& digest = {});
  /// What the server reports. After an update, that is the sequence number.
  std::string weight_version();

 private:
  class Impl;
  friend struct Internal;
  explicit EngineClient(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<Impl> impl_;
};

struct ServersOptions {
  VersionSelector version = {};
  /// Goes on until interrupted, through any error of a server and any transient one of the store.
  /// A server that reports another version, as after a restart, is updated again.
  bool follow = false;
  bool complete = false;
  /// Called from any thread.
  std::function<void(const std::string& address, const ServerUpdate&)> updated = {};
  EngineClientOptions client = {};
  SubscriberOptions subscriber = {};
};

/// Updates all the servers at once; none waits for another. Unless it follows, it throws the first
/// server's failure when all have ended.
void update_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& addresses,
                    const ServersOptions& options);

#pragma GCC visibility pop

}  // namespace weightpulse
