#pragma once

#include "control/messages.h"

namespace weightpulse {

/// What a server's operator has put into WEIGHTPULSE_WORKER.
class ServerSettings {
 public:
  /// Throws InvalidArgument.
  explicit ServerSettings(const std::string& text);

  const nlohmann::json& fields() const { return fields_; }
  /// The fields of `asked` that take effect: none, unless the operator has set "any_url". Throws
  /// TrustError if `asked` expects something else of the server. A call that `names_its_weights`,
  /// by a digest or a stream's id, may expect other values, such as another URL of one stream.
  nlohmann::json grant(const nlohmann::json& asked, bool names_its_weights) const;
  /// The settings that a subscriber takes, with those that were `granted`.
  nlohmann::json for_subscriber(const nlohmann::json& granted) const;

 private:
  nlohmann::json fields_;
};

/// These take the result of `for_subscriber`.
std::shared_ptr<Store> store_for(const nlohmann::json& settings);
SubscriberOptions options_for(const nlohmann::json& settings);

}  // namespace weightpulse
