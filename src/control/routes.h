#pragma once

#include <weightpulse/internal/access.h>

#include <nlohmann/json.hpp>

#include "store/http/client.h"

namespace weightpulse {

/// JSON over HTTP, to one server. Calls throw IoError, or TrustError if the key is refused.
class JsonServer {
 public:
  JsonServer(const std::string& address, const EngineClientOptions& options);

  /// Its address, fit for messages.
  const std::string& name() const { return name_; }
  /// A GET, or with a `body` a POST. Empty if the route does not exist.
  std::optional<nlohmann::json> try_call(const std::string& route, const nlohmann::json& body = {});
  nlohmann::json call(const std::string& route, const nlohmann::json& body = {});

 private:
  std::string address_;
  std::string name_;
  Headers headers_;
  Seconds timeout_;
  HttpClient http_;
};

/// One engine's way to do what an update needs.
class EngineRoutes {
 public:
  /// Asks the server which engine it is. It must outlive the result.
  static std::unique_ptr<EngineRoutes> of(JsonServer& server);
  /// The routes of a client inside a worker, whose engine pauses and resumes by itself.
  static std::unique_ptr<EngineRoutes> in_worker(const Internal::AskWorker& ask);
  virtual ~EngineRoutes() = default;

  virtual std::string weight_version() = 0;
  virtual void set_weight_version(const std::string& version) = 0;
  /// Throws if `ask_workers` would harm a server that has no adapter. It may be slow.
  virtual void check_adapter() {}
  /// Calls "fetch" or "commit" on every worker. The replies speak for all of them.
  virtual nlohmann::json ask_workers(const std::string& method,
                                     const nlohmann::json& worker_request) = 0;
  /// Looks at the `replies` of a fetch that is ready, and throws if the update must not go on.
  virtual void check(const nlohmann::json& /*replies*/) {}
  /// Stops generation, clears the caches, and runs `work`. Requests that were under way compute
  /// their prefixes again.
  virtual void pause(const std::function<void()>& work) = 0;
  virtual void resume() = 0;
};

}  // namespace weightpulse
