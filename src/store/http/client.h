#pragma once

#include <weightpulse/store.h>

#include <map>
#include <mutex>

#include "base/interrupt.h"

namespace weightpulse {

using Headers = std::map<std::string, std::string>;  ///< Names are in lower case.

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Headers headers = {};
  ByteView body = {};
  /// A GET asks for this range, and gets it even from a server that ignores ranges.
  /// For any other method, `length` caps the reply.
  ReadOptions range = {};
  /// How long the server may stay silent without being at fault, as in a long poll.
  Seconds wait{0};
};

struct HttpResponse {
  long status = 0;
  Headers headers;
  Bytes body;
  bool retried = false;  ///< An earlier try may have taken effect.
};

/// HTTP with deadlines, retries and resumption. Threads may share it, and it survives a fork.
class HttpClient {
 public:
  struct Policy {
    /// Called before each try, to add headers that must be fresh.
    std::function<void(const HttpRequest&, Headers&)> sign = {};
    /// Looks at a complete reply. Returns the reason to send the request again, or nullopt.
    std::function<std::optional<std::string>(const HttpResponse&)> retry = {};
    bool follow_redirects = false;
    bool once = false;  ///< Makes one try, and returns whatever the server answers.
  };

  explicit HttpClient(const StoreOptions& options);
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  /// Retries broken connections, 408, 429 and most 5xx with jittered backoff. Throws StoreError
  /// once the timeout passes with no progress, or at once for a permanent error.
  HttpResponse send(HttpRequest request, const Policy& policy);

 private:
  class Connection;
  std::unique_ptr<Connection> borrow();
  void give_back(std::unique_ptr<Connection> connection);
  void forget_parent();

  Seconds timeout_;
  std::string ca_file_;
  BriefMutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
  int process_;
};

/// The headers for a request with a JSON body, with `key` as the bearer token unless it is empty.
/// Throws InvalidArgument.
Headers json_headers(const std::string& key);

bool is_success(const HttpResponse& response);

}  // namespace weightpulse
