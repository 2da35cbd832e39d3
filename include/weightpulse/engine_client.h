#pragma once

#include <weightpulse/placement.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct EngineClientOptions {
  /// A JSON object for the server's workers: the stream's "url" as they reach it, and any of
  /// "host_copy", "trust", "secret" and the other keywords of Python's PlacedSubscriber.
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
  /// `complete` has it load every tensor. It must find any `digest` at that sequence number.
  ServerUpdate update(uint64_t sequence, bool complete = false,
                      const std::optional<Digest>& digest = {});
  /// What the server reports. After an update, that is the sequence number.
  std::string weight_version();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

struct ServersOptions {
  /// By default the newest.
  std::optional<uint64_t> sequence = {};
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
