#include "store/http/client.h"

#include <unistd.h>
#include <weightpulse/error.h>

#include <utility>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "store/http/transfer.h"
#include "store/http/url.h"
#include "store/monitor.h"

namespace weightpulse {
namespace {

constexpr Seconds kFirstStall{10};
constexpr Seconds kShortestTry{0.2};

bool is_transient(long status) {
  return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

}  // namespace

Headers json_headers(const std::string& key) {
  if (std::ranges::any_of(key, [](char c) { return c <= ' ' || c > '~'; }))
    throw InvalidArgument("a key may not hold spaces, control characters or any but ASCII");
  Headers headers = {{"content-type", "application/json"}};
  if (!key.empty()) headers["authorization"] = "Bearer " + key;
  return headers;
}

bool is_success(const HttpResponse& response) { return response.status / 100 == 2; }

HttpClient::HttpClient(const StoreOptions& options)
    : timeout_(options.timeout),
      ca_file_(options.ca_file.empty() ? environment("SSL_CERT_FILE").value_or("")
                                       : local_path(options.ca_file).native()),
      process_(::getpid()) {}

HttpClient::~HttpClient() { forget_parent(); }

void HttpClient::forget_parent() {
  if (process_ == ::getpid()) return;
  process_ = ::getpid();
  // The connections are leaked: closing them in a forked child would shut down the parent's
  // sessions.
  for (auto& connection : idle_) std::ignore = connection.release();
  idle_.clear();
}

std::unique_ptr<HttpClient::Connection> HttpClient::borrow() {
  const std::scoped_lock lock(mutex_);
  forget_parent();
  if (idle_.empty()) return std::make_unique<Connection>();
  std::unique_ptr<Connection> connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

void HttpClient::give_back(std::unique_ptr<Connection> connection) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(connection));
}

HttpResponse HttpClient::send(HttpRequest request, const Policy& policy) {
  RetryBudget budget(timeout_, request.wait);
  Backoff backoff(Seconds(0.05), Seconds(3));
  Seconds stall = std::min(kFirstStall, timeout_ / 3);
  Bytes content;
  for (int tries = 1;; ++tries) {
    check_interrupt();
    Headers headers = request.headers;
    if (policy.sign) policy.sign(request, headers);
    if (!request.range.immutable) content.clear();
    const size_t held = content.size();
    HttpResponse response;
    response.retried = tries > 1;
    std::unique_ptr<Connection> connection = borrow();
    if (request.wait > Seconds(0)) expect_silence(request.wait);
    Outcome outcome = connection->perform(
        request, headers, {ca_file_, policy.follow_redirects, stall}, budget, content, response);
    if (outcome.kind == Outcome::kAnswered) {
      give_back(std::move(connection));
      // A range that starts at the end of an object is empty, not wrong.
      if (response.status == 416) response.status = 206;
      if (is_success(response)) response.body = std::exchange(content, {});
      std::optional<std::string> why = policy.retry ? policy.retry(response) : std::nullopt;
      if (policy.once || (!why && !is_transient(response.status))) return response;
      outcome.why = why.value_or(concat("the server answered ", response.status));
    }
    if (!policy.once && outcome.kind != Outcome::kPermanent) note_retry(outcome.why);
    if (policy.once || outcome.kind == Outcome::kPermanent || budget.left() < kShortestTry) {
      throw StoreError(concat(request.method, " ", public_part(request.url), " failed",
                              tries > 1 ? concat(" ", tries, " times") : "", ": ", outcome.why));
    }
    // Only the first try is a long poll, so a server that is gone shows within the timeout.
    if (std::exchange(request.wait, Seconds(0)) > Seconds(0))
      budget = RetryBudget(timeout_, request.wait);
    // A slow network may only be draining its buffers, so the next try allows a longer silence.
    if (outcome.kind == Outcome::kStalled) stall *= 1.5;
    if (content.size() > held && request.range.immutable) backoff.reset();
    pause_for(std::min(backoff.next(), budget.left() / 2));
  }
}

}  // namespace weightpulse
