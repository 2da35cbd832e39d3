#pragma once

#include <weightpulse/store.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct ServerOptions {
  std::string host = "127.0.0.1";  ///< An IPv4 or IPv6 address.
  uint16_t port = 0;               ///< 0 picks a free port.
  /// If set, every path but /health needs this bearer token. Beyond loopback, either a token or
  /// `is_public` is required.
  std::string token = {};
  unsigned connections = 1024;  ///< Served at once; more get 503.
  /// A relay's cache is one file in this folder; by default TMPDIR or /var/tmp.
  std::filesystem::path cache_folder = {};
  uint64_t cache_bytes = uint64_t{32} << 30;
  std::function<void(const std::string&)> warn = {};
  /// Keeps the cache file under a name, so that the next relay of the same URL can reuse the cache.
  /// Needs a `cache_folder`.
  bool keep_cache = false;
  /// Takes workers' reports, and passes them on to the store.
  bool reports = true;
  /// A certificate chain in PEM. If set, the server speaks only TLS. The file may hold the key too.
  std::filesystem::path tls_certificate = {};
  std::filesystem::path tls_key = {};
  /// In place of a token: lets anyone who reaches the port read the stream, and takes no reports.
  bool is_public = false;
};

/// Serves one stream over HTTP until destroyed, with long polling, a status page, /health and
/// /metrics. In front of a store that is not local, the server is a caching relay, and relays can
/// be chained. The server needs no keys: it passes signed and encrypted objects on unread.
class Server {
 public:
  /// Throws InvalidArgument for a host beyond loopback with neither a token nor `is_public`, and
  /// IoError if it cannot listen.
  explicit Server(const std::shared_ptr<Store>& store, const ServerOptions& options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Such as "http://127.0.0.1:8420".
  std::string url() const;
  /// Blocks until interrupted. The server runs whether or not this is called.
  [[noreturn]] static void wait();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Answers a follower's liveness probe on any path, until destroyed: 200, or 503 once the follower
/// has made no progress for `patience`. Waiting for a store counts as progress, since a restart
/// would not help.
class Probe {
 public:
  /// `address` is HOST:PORT. Throws IoError if it cannot listen.
  explicit Probe(const std::string& address, Seconds patience = Seconds(300));

  /// Returns an `execution` that also reports progress to the probe; give it to the follower. The
  /// result keeps the probe alive.
  Execution watching(Execution execution) const;
  std::string url() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
