#pragma once

#include <weightpulse/error.h>
#include <weightpulse/stream.h>

namespace weightpulse {

// Settings, calls and replies are JSON objects, which docs/engines.md describes.

/// Returns the text of WEIGHTPULSE_WORKER without its null fields. Throws InvalidArgument if a
/// field is unknown or wrong, and any error of reading the keys that it names.
std::string check_server_settings(const std::string& settings);

/// The settings of a rank's subscriber: the operator's, and whatever `asked` may add to them.
/// "anonymous" is true if the URL is the caller's.
std::string subscriber_settings(const std::string& settings, const std::string& asked);

struct UpdaterOptions {
  std::string settings;
  std::string default_name;
  /// Sends a method and its request to each of the server's engines, and returns an array of the
  /// replies. Two threads may call it at once. The methods are:
  /// - "state": whether the engine is held, and the length of its last pause once that has ended.
  /// - "fetch": starts or polls a download or a proof, which the ranks run while they generate.
  /// - "commit": writes between two steps, and ends a hold.
  /// - "hold": runs no step until the next commit.
  std::function<std::string(const std::string& method, const std::string& request)> ask_engines;
  /// Ends a server that cannot reach the first version that its settings ask for.
  std::function<void(ErrorKind, const std::string&)> give_up;
  std::function<void(const std::string&)> warn;
};

/// Moves one server towards its target, on threads of its own: the newest version, a tag, or a
/// pinned version. Nothing else writes the server's weights. Threads may share an updater.
class Updater {
 public:
  explicit Updater(UpdaterOptions options);
  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;
  ~Updater();

  /// Sets the target that a call names, and returns a ticket for its outcome. Throws if the call is
  /// malformed or forbidden. If the target cannot be reached, the earlier one comes back.
  uint64_t aim(const std::string& call);
  /// The result or the error of a call. Empty until the call has ended.
  std::optional<std::string> outcome(uint64_t ticket);

  /// Whether the server may take requests.
  bool is_ready() const;
  std::string status() const;
  /// In Prometheus's text format. Of an error, only the kind is given.
  std::string metrics() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace weightpulse
