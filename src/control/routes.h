#pragma once

#include <weightpulse/internal/access.h>

#include <nlohmann/json.hpp>

#include "store/http/client.h"

namespace weightpulse {

/// A client that exchanges JSON with one server over HTTP. Calls throw IoError, also if the server
/// refuses the API key.
class JsonServer {
 public:
  JsonServer(const std::string& address, const EngineClientOptions& options);

  /// The server's address without any password or query, for use in messages.
  const std::string& name() const { return name_; }
  /// Sends a GET, or a POST if there is a `body`. Returns nullopt if the route does not exist.
  std::optional<nlohmann::json> try_call(const std::string& route, const nlohmann::json& body = {});
  nlohmann::json call(const std::string& route, const nlohmann::json& body = {});

 private:
  std::string address_;
  std::string name_;
  Headers headers_;
  Seconds timeout_;
  HttpClient http_;
};

/// The steps of an update, as calls to the routes of one kind of engine.
class EngineRoutes {
 public:
  /// Asks the server whether it is vLLM or SGLang. `server` must outlive the result.
  static std::unique_ptr<EngineRoutes> of(JsonServer& server);
  /// The routes of a client inside a worker, whose engine pauses and resumes by itself.
  static std::unique_ptr<EngineRoutes> in_worker(const Internal::AskWorker& ask);
  virtual ~EngineRoutes() = default;

  virtual std::string weight_version() = 0;
  virtual void set_weight_version(const std::string& version) = 0;
  /// Throws if the server has no weightpulse adapter and `ask_workers` would harm it. This check
  /// may be slow.
  virtual void check_adapter() {}
  /// Calls "fetch" or "commit" on every worker. The replies together cover all workers.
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
