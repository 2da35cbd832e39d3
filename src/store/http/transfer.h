#pragma once

#include <curl/curl.h>

#include <utility>

#include "store/http/client.h"

namespace weightpulse {

/// The deadline of one request across its tries. Only getting further than every earlier try counts
/// as progress, so a transfer that keeps starting over still runs out of time.
class RetryBudget {
 public:
  RetryBudget(Seconds timeout, Seconds wait)
      : timeout_(timeout), deadline_(deadline_after(timeout + wait)) {}

  void reached(uint64_t bytes) {
    constexpr uint64_t kProgressBytes = 32 << 10;
    if (bytes < mark_ + kProgressBytes) return;
    mark_ = bytes;
    deadline_ = std::max(deadline_, deadline_after(timeout_));
  }
  /// Whether an upload has got further than in any earlier try.
  bool is_new_upload(uint64_t bytes) {
    return std::exchange(sent_, std::max(sent_, bytes)) < bytes;
  }
  Seconds left() const { return deadline_ - Clock::now(); }

 private:
  Seconds timeout_;
  Clock::time_point deadline_;
  uint64_t mark_ = 0;
  uint64_t sent_ = 0;
};

/// How one try ended.
struct Outcome {
  enum Kind : uint8_t { kAnswered, kBroken, kStalled, kPermanent };
  Kind kind = kAnswered;
  std::string why = {};
};

/// One libcurl handle, which keeps its connection open between requests.
class HttpClient::Connection {
 public:
  Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  struct Settings {
    const std::string& ca_file;
    bool follow_redirects;
    Seconds stall;  ///< Gives up after this much silence.
  };

  /// Makes one try, asking only for the part of the range that `content` lacks. Bytes of the range
  /// are appended to `content`, even if the try breaks. The body of an error goes to `response`.
  Outcome perform(const HttpRequest& request, const Headers& headers, const Settings& settings,
                  RetryBudget& patience, Bytes& content, HttpResponse& response);

 private:
  Outcome drive(Seconds stall, RetryBudget& patience, uint64_t held);

  CURL* easy_;
  CURLM* multi_;
};

}  // namespace weightpulse
