#include "control/server_api.h"

namespace weightpulse {

class EngineClient::Impl : public ServerApi {
  using ServerApi::ServerApi;
};

EngineClient::EngineClient(const std::string& address, const EngineClientOptions& options)
    : impl_(std::make_shared<Impl>(address, options)) {}

ServerUpdate EngineClient::update(const VersionSelector& version, bool complete,
                                  const std::optional<Digest>& digest) {
  version.check();
  if (version.is_newest()) throw InvalidArgument("name a sequence number, a step or a tag");
  nlohmann::json call = json_of(version);
  call["complete"] = complete;
  if (digest) call["digest"] = digest->hex();
  return impl_->aim_and_wait(call);
}

ServerUpdate EngineClient::follow(const std::optional<std::string>& tag) {
  nlohmann::json call = json_of(VersionSelector{.tag = tag});
  call["follow"] = true;
  return impl_->aim_and_wait(call);
}

void EngineClient::aim(const VersionSelector& version, bool follow) {
  nlohmann::json call = json_of(version);
  call["follow"] = follow;
  impl_->aim(call);
}

std::string EngineClient::weight_version() { return impl_->status().weight_version; }

}  // namespace weightpulse
