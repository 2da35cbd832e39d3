#pragma once

#include "control/messages.h"
#include "store/http/client.h"

namespace weightpulse {

/// The route of one server's updater. Calls throw the updater's own error, or IoError if the server
/// cannot be reached or refuses the API key. Threads may share it.
class ServerApi {
 public:
  ServerApi(const std::string& address, const EngineClientOptions& options);

  struct Status {
    std::string instance;  ///< Differs after a restart.
    std::string weight_version;
    uint64_t updates = 0;
    std::optional<ServerUpdate> last = {};
  };
  Status status();
  /// `call` names the target. The settings and the timeout are added to it.
  void aim(nlohmann::json call);
  ServerUpdate aim_and_wait(nlohmann::json call);

 private:
  /// Sends a GET, or a POST if there is a `body`, and gives the reply to `read`.
  void send(const nlohmann::json& body, const std::function<void(const nlohmann::json&)>& read);

  const std::string address_;
  const std::string name_;  ///< The address without any password or query.
  const nlohmann::json settings_;
  const Headers headers_;
  const Seconds timeout_;
  HttpClient http_;
};

}  // namespace weightpulse
