#pragma once

#include <filesystem>
#include <optional>

#include "base/task.h"

struct bio_st;
struct ssl_ctx_st;

namespace weightpulse {

/// Speaks TLS at one address, and passes the plain bytes to and from another. Debian's CivetWeb
/// cannot do so itself, since it looks for OpenSSL 1.1.
class TlsFront {
 public:
  /// An empty `key` is in the certificate's file. Throws InvalidArgument or IoError.
  TlsFront(const std::string& address, const std::filesystem::path& certificate,
           const std::filesystem::path& key, std::string inner_address, uint64_t connections);

  std::string port() const;

 private:
  void accept_all(uint64_t connections);
  void serve(int client) const;

  const std::string inner_address_;
  std::shared_ptr<ssl_ctx_st> context_;
  std::shared_ptr<bio_st> acceptor_;
  std::atomic<bool> is_full_ = false;
  std::optional<Task> task_;
};

}  // namespace weightpulse
