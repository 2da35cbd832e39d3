#include <weightpulse/error.h>
#include <weightpulse/server.h>

#include <cmath>

#include "base/interrupt.h"
#include "base/text.h"
#include "serve/listener.h"

namespace weightpulse {

class Probe::Impl {
 public:
  std::atomic<Clock::time_point> active = Clock::now();
  std::optional<Listener> listener;
};

Probe::Probe(const std::string& address, Seconds patience) : impl_(std::make_shared<Impl>()) {
  const size_t colon = address.rfind(':');
  const uint64_t port = parse_number(address.substr(colon + 1)).value_or(UINT64_MAX);
  if (colon == std::string::npos || port > UINT16_MAX)
    throw InvalidArgument(concat("the probe's address ", quote(address), " is not HOST:PORT"));
  std::string host = address.substr(0, colon);
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  const auto answer = [own = impl_.get(), patience](const ServerRequest& /*request*/) {
    const Seconds idle = Clock::now() - own->active.load();
    ServerReply reply = ServerReply::of_text(
        idle < patience ? 200 : 503,
        idle < patience ? "ok\n" : concat("stuck for ", std::lround(idle.count()), " s\n"));
    reply.closes_connection = true;
    return reply;
  };
  impl_->listener.emplace(Listener::Options{
      .host = host, .port = static_cast<uint16_t>(port), .connections = 16, .handle = answer});
}

Execution Probe::watching(Execution execution) const {
  execution.progress = [own = impl_, outer = std::move(execution.progress)](
                           std::string_view stage, uint64_t done, uint64_t total) {
    own->active = Clock::now();
    if (outer) outer(stage, done, total);
  };
  return execution;
}

std::string Probe::url() const {
  return impl_->listener->url();  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace weightpulse
