#pragma once

#include <weightpulse/placement.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct EngineClientOptions {
  /// What the caller expects of the server's WEIGHTPULSE_WORKER, as a JSON object such as
  /// {"url": ...}. A server with other settings refuses the call, unless a digest proves the
  /// stream.
  std::string settings = "{}";
  /// Sent with each request as a bearer token.
  std::string api_key = {};
  /// How long a call waits. The server goes on towards its target afterwards.
  Seconds timeout{1800};
  std::function<void(const std::string&)> warn = {};
};

/// How a server reached a version.
struct ServerUpdate {
  Synced synced;
  Seconds pause{0};  ///< From the last step before the write until its requests could go on.
  bool was_complete = false;  ///< The server loaded every tensor, and not only the changes.
  Proof proof;                ///< The proof of the server's memory after the update.
};

/// Tells a vLLM or SGLang server which version to hold. The server does all the work, so any number
/// of clients may call at once, or die. A call that fails leaves the server's target as it was. If
/// a later call replaces the target first, the earlier one throws Conflict.
class EngineClient {
 public:
  explicit EngineClient(const std::string& address, const EngineClientOptions& options = {});

  /// Pins the server to `version`, which must have a field set, and waits until the server has
  /// proved it. `complete` has the server load every tensor. With a `digest`, a version with other
  /// weights is a Conflict.
  ServerUpdate update(const VersionSelector& version, bool complete = false,
                      const std::optional<Digest>& digest = {});
  /// Has the server follow `tag` or else the newest version, and waits until it has proved that.
  ServerUpdate follow(const std::optional<std::string>& tag = {});
  /// Sets the target as `update` or `follow` does, and returns at once.
  void aim(const VersionSelector& version, bool follow = false);
  /// The sequence number that the server holds, or "unproved", or "default" before any update.
  std::string weight_version();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

struct ServersOptions {
  VersionSelector version = {};
  /// Has the servers follow the newest version or the tag, and runs until interrupted. A server
  /// that restarts, or could not be told, is told again.
  bool follow = false;
  bool complete = false;
  /// Called from any thread.
  std::function<void(const std::string& address, const ServerUpdate&)> updated = {};
  EngineClientOptions client = {};
  SubscriberOptions subscriber = {};
};

/// Tells all the servers concurrently; no server waits for another. Without `options.follow`,
/// throws the first server's failure once all the updates have ended.
void update_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& addresses,
                    const ServersOptions& options);

#pragma GCC visibility pop

}  // namespace weightpulse
