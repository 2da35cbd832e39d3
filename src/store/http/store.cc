#include <weightpulse/error.h>

#include <cmath>

#include "base/clock.h"
#include "base/crypto.h"
#include "base/text.h"
#include "store/http/client.h"
#include "store/http/url.h"
#include "store/monitor.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

// The longest single long poll. For this long, a frozen server looks like a server with no news.
constexpr Seconds kMaxPoll{4};
constexpr Seconds kPollPeriod{0.5};

/// Reads from any static web server. A server that honours `Prefer: wait` is long-polled.
class HttpStore final : public Store {
 public:
  HttpStore(std::string_view url, const StoreOptions& options)
      : client_(options),
        timeout_(options.timeout),
        base_(url.substr(0, url.find('?'))),
        query_(url.substr(base_.size())),
        token_(options.token) {
    if (token_.empty() && !options.is_anonymous)
      token_ = environment("WEIGHTPULSE_TOKEN").value_or("");
    while (base_.ends_with('/')) base_.pop_back();
    if (token_.find_first_of("\r\n") != std::string::npos)
      throw InvalidArgument("the token holds a line break");
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    return content_of(key, send(request_for(key, options)));
  }

  std::optional<Bytes> watch(const std::string& key, uint64_t limit,
                             const std::optional<Bytes>& known, Seconds timeout) override {
    const auto deadline = deadline_after(timeout);
    while (true) {
      const auto started = Clock::now();
      HttpRequest request = request_for(key, {.length = limit});
      // `Prefer: wait` counts whole seconds, so the last fraction of a second is covered by plain
      // polls.
      request.wait = Seconds(
          std::floor(std::clamp<Seconds>(deadline - started, Seconds(0), kMaxPoll).count() + 0.01));
      if (known) request.headers["if-none-match"] = concat('"', to_hex(sha256(*known)), '"');
      HttpResponse response = send(request);
      const bool can_wait = response.headers.contains("preference-applied");
      if (response.status != 304) {
        if (std::optional<Bytes> bytes = content_of(key, std::move(response)); bytes != known)
          return bytes;
      }
      if (Clock::now() >= deadline) return known;
      note_answer();
      pause_for(
          std::min<Seconds>(started + (can_wait ? kPollPeriod / 10 : kPollPeriod) - Clock::now(),
                            deadline - Clock::now()));
    }
  }

  /// Sends a worker's report, with no retry, since the next report will be newer anyway.
  void put(const std::string& key, const Blob& bytes) override {
    if (!is_report_key(key)) refuse();
    const Bytes body = bytes.read_all();
    HttpRequest request = request_for(key, {.length = 1000});
    request.method = "PUT";
    request.body = body;
    const HttpResponse response = client_.send(request, {.once = true});
    if (!is_success(response)) {
      throw StoreError(concat("the server answered ", response.status,
                              response.status == 405 ? ", so it takes no reports" : ""));
    }
  }
  bool create(const std::string& /*key*/, const Blob& /*bytes*/) override { refuse(); }
  void remove(const std::string& /*key*/) override { refuse(); }
  std::vector<std::string> list(const std::string& folder) override {
    if (folder == kReportsFolder) return {kAllReportsKey};
    const std::optional<Bytes> listing = get(concat(kListPrefix, folder), {});
    if (!listing || !(listing->empty() || as_text(*listing).starts_with(folder + "/"))) {
      throw InvalidArgument(
          concat(name(),
                 " is read-only, and does not list its keys as "
                 "`weightpulse serve` does; name the folder or bucket behind it"));
    }
    std::vector<std::string> keys;
    for (const std::string_view key : split(as_text(*listing), '\n')) {
      if (!key.empty()) keys.emplace_back(key);
    }
    return keys;
  }
  std::string name() const override { return public_part(base_); }

 private:
  [[noreturn]] void refuse() const {
    throw InvalidArgument(concat(name(), " is read-only; write to the folder or bucket behind it"));
  }

  HttpRequest request_for(const std::string& key, const ReadOptions& options) const {
    check_key(key);
    HttpRequest request = {.url = concat(base_, "/", key, query_), .range = options};
    if (!token_.empty()) request.headers["authorization"] = "Bearer " + token_;
    if (!options.immutable) request.headers["cache-control"] = "no-cache";
    return request;
  }

  HttpResponse send(const HttpRequest& request) {
    const auto ask_to_wait = [](const HttpRequest& attempt, Headers& headers) {
      if (attempt.wait > Seconds(0)) headers["prefer"] = concat("wait=", attempt.wait.count());
    };
    return client_.send(request, {.sign = ask_to_wait, .follow_redirects = true});
  }

  std::optional<Bytes> content_of(const std::string& key, HttpResponse response) const {
    if (is_success(response)) return std::move(response.body);
    const std::string request = concat("GET ", name(), "/", key, ": ");
    if (response.status == 404 && response.headers.contains(kUnavailableHeader))
      throw Unavailable(request + "the relay lacks it, and its upstream is unavailable", timeout_);
    if (response.status == 404 || response.status == 410) return std::nullopt;
    const bool denied = response.status == 401 || response.status == 403;
    const std::string message =
        concat(request, "the server answered ", response.status,
               denied ? "; check the token (--token-file or WEIGHTPULSE_TOKEN)" : "");
    if (response.status == 403) throw Forbidden(message);
    throw StoreError(message);
  }

  HttpClient client_;
  Seconds timeout_;
  std::string base_;
  std::string query_;
  std::string token_;
};

}  // namespace

std::shared_ptr<Store> http_store(std::string_view url, const StoreOptions& options) {
  return std::make_shared<HttpStore>(url, options);
}

}  // namespace weightpulse
