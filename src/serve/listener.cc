#include "serve/listener.h"

#include <arpa/inet.h>
#include <civetweb.h>
#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {
namespace {

std::string address_of(const std::string& host) {
  if (host == "localhost") return "127.0.0.1";
  in6_addr parsed = {};
  if (::inet_pton(AF_INET, host.c_str(), &parsed) != 1 &&
      ::inet_pton(AF_INET6, host.c_str(), &parsed) != 1)
    throw InvalidArgument(concat("the host ", quote(host), " is not an IP address"));
  return host;
}

}  // namespace

bool is_loopback(const std::string& host) {
  const std::string address = address_of(host);
  in6_addr parsed = {};
  if (::inet_pton(AF_INET6, address.c_str(), &parsed) == 1) return IN6_IS_ADDR_LOOPBACK(&parsed);
  return address.starts_with("127.");
}

Listener::Listener(Options options) : options_(std::move(options)) {
  [[maybe_unused]] static const unsigned initialised = mg_init_library(0);
  std::string host = address_of(options_.host);
  if (host.find(':') != std::string::npos) host = concat("[", host, "]");
  const bool has_tls = !options_.certificate.empty();
  if (!has_tls && !options_.key.empty()) throw InvalidArgument("a TLS key needs its certificate");
  const std::string address = concat(host, ":", options_.port);
  const std::string plain = has_tls ? "127.0.0.1:0" : address;
  // Each connection has a thread, so an idle or silent one is closed soon.
  const std::string timeout = concat(kRequestTimeout.count());
  const std::map<std::string, std::string> settings = {{"listening_ports", plain},
                                                       {"num_threads", concat(options_.threads)},
                                                       {"listen_backlog", "4096"},
                                                       {"connection_queue", "4096"},
                                                       {"tcp_nodelay", "1"},
                                                       {"enable_keep_alive", "yes"},
                                                       {"keep_alive_timeout_ms", timeout},
                                                       {"request_timeout_ms", timeout}};
  std::vector<const char*> flat;
  for (const auto& [name, value] : settings) flat.insert(flat.end(), {name.c_str(), value.c_str()});
  flat.push_back(nullptr);

  mg_callbacks callbacks = {};
  callbacks.begin_request = [](mg_connection* connection) {
    static_cast<Listener*>(mg_get_request_info(connection)->user_data)
        ->options_.handle(Exchange(connection));
    return 200;
  };
  callbacks.connection_close = [](const mg_connection* connection) {
    const auto* self = static_cast<Listener*>(mg_get_user_data(mg_get_context(connection)));
    if (self->options_.closed) self->options_.closed();
  };
  context_ = {mg_start(&callbacks, this, flat.data()), mg_stop};
  if (!context_) {
    throw IoError(concat("cannot listen on ", plain, " with ", options_.threads,
                         " threads; is the port taken?"));
  }
  mg_server_port port = {};
  mg_get_server_ports(context_.get(), 1, &port);
  if (has_tls) {
    front_.emplace(address, options_.certificate, options_.key, concat("127.0.0.1:", port.port),
                   2 * options_.threads);
  }
  url_ = front_ ? concat("https://", host, ":", front_->port())
                : concat("http://", host, ":", port.port);
}

}  // namespace weightpulse
