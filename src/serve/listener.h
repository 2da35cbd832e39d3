#pragma once

#include <set>

#include "base/task.h"
#include "serve/http_message.h"

struct MHD_Daemon;

namespace weightpulse {

/// Whether only this machine can reach a listener on `host`. Throws InvalidArgument if `host` is no
/// IP address.
bool is_loopback(const std::string& host);

/// Answers HTTP or HTTPS through libmicrohttpd, with a thread for each connection.
class Listener {
 public:
  struct Options {
    std::string host;
    uint16_t port = 0;
    unsigned connections = 0;   ///< Past this limit, a new connection ends the idlest one.
    fs::path certificate = {};  ///< With a certificate, the listener speaks TLS.
    fs::path key = {};          ///< By default, the key is in the certificate's file.
    std::function<ServerReply(const ServerRequest&)> handle = {};
  };

  /// Throws InvalidArgument, or IoError if the port cannot be opened.
  explicit Listener(Options options);

  const std::string& url() const { return url_; }

 private:
  struct Connection;

  /// Past the limit, ends the connection that has waited longest for a request. If all others are
  /// busy, that is the new connection. libmicrohttpd's own limit would always turn the new
  /// connection away, so silent clients could keep others out.
  void make_room();
  /// Ends connections whose request is overdue. libmicrohttpd times out only a silent connection,
  /// so the head of a request could otherwise trickle in for ever.
  void close_slow_requests();

  const Options options_;
  std::string url_;
  std::mutex mutex_;
  std::set<Connection*> connections_;
  std::optional<Task> watchdog_;
  std::shared_ptr<MHD_Daemon> daemon_;
};

}  // namespace weightpulse
