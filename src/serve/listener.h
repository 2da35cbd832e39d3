#pragma once

#include "serve/exchange.h"
#include "serve/tls_front.h"

struct mg_context;

namespace weightpulse {

/// Whether only this machine can reach a listener on `host`. Throws InvalidArgument if that is no
/// IP address.
bool is_loopback(const std::string& host);

/// Answers HTTP for as long as it lives. A connection keeps one thread from start to end, and is
/// closed if a request takes longer than kRequestTimeout to arrive.
class Listener {
 public:
  struct Options {
    std::string host;
    uint16_t port = 0;
    uint64_t threads = 0;
    std::filesystem::path certificate = {};  ///< With one, it speaks TLS.
    std::filesystem::path key = {};
    std::function<void(Exchange)> handle = {};  ///< Must not throw.
    std::function<void()> closed = {};
  };

  /// Throws InvalidArgument, or IoError if it cannot listen.
  explicit Listener(Options options);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  const std::string& url() const { return url_; }

 private:
  const Options options_;
  std::unique_ptr<mg_context, void (*)(mg_context*)> context_{nullptr, nullptr};
  std::optional<TlsFront> front_;
  std::string url_;
};

}  // namespace weightpulse
