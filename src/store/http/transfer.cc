#include "store/http/transfer.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/priority.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "store/monitor.h"

namespace weightpulse {
namespace {

constexpr size_t kMaxErrorBytes = 64 << 10;
constexpr uint64_t kMaxReservedBytes = 4 << 20;

/// Sorts what a server sends into headers, wanted content, and the text of an error.
class Receiver {
 public:
  Receiver(const HttpRequest& request, Bytes& content, HttpResponse& response)
      : range_(request.range),
        content_(content),
        response_(response),
        asked_(range_.offset + content.size()) {}

  bool has_enough() const { return has_enough_; }
  const std::string& fault() const { return fault_; }

  static size_t on_header(char* data, size_t /*size*/, size_t count, void* self) {
    return static_cast<Receiver*>(self)->guarded(&Receiver::header, {data, count});
  }
  static size_t on_body(char* data, size_t /*size*/, size_t count, void* self) {
    return static_cast<Receiver*>(self)->guarded(&Receiver::body, {data, count});
  }

 private:
  // Exceptions must not cross libcurl. Taking fewer bytes than offered ends the transfer.
  size_t guarded(bool (Receiver::*take)(std::string_view), std::string_view data) noexcept {
    try {
      return (this->*take)(data) ? data.size() : 0;
    } catch (const std::exception& error) {
      fault_ = error.what();
      return 0;
    }
  }

  bool header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response_.headers.clear();
      response_.status =
          static_cast<long>(parse_number(line.substr(line.find(' ') + 1, 3)).value_or(0));
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      response_.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
    return true;
  }

  /// Where in the object the body starts, going by Content-Range whatever the status.
  std::optional<uint64_t> body_start() const {
    const auto header = response_.headers.find("content-range");
    if (header == response_.headers.end())
      return response_.status == 206 ? std::nullopt : std::optional<uint64_t>(0);
    const std::string_view text = header->second;
    if (!text.starts_with("bytes ")) return std::nullopt;
    return parse_number(text.substr(6, text.find('-') - 6));
  }

  bool body(std::string_view data) {
    if (!is_success(response_)) {
      const ByteView kept = as_bytes(data.substr(0, kMaxErrorBytes - response_.body.size()));
      response_.body.insert(response_.body.end(), kept.begin(), kept.end());
      has_enough_ = kept.size() != data.size();
      return !has_enough_;
    }
    note_progress();
    if (!to_skip_) {
      const std::optional<uint64_t> start = body_start();
      if (!start || *start > asked_) {
        fault_ = "the server sent another range than was asked for";
        return false;
      }
      to_skip_ = asked_ - *start;
      // Letting the buffer grow by reallocation would briefly hold a chunk twice.
      if (range_.length <= kMaxReservedBytes) content_.reserve(range_.length);
    }
    const size_t skipped = std::min<uint64_t>(*to_skip_, data.size());
    *to_skip_ -= skipped;
    const ByteView kept = as_bytes(data.substr(skipped, range_.length - content_.size()));
    content_.insert(content_.end(), kept.begin(), kept.end());
    has_enough_ = skipped + kept.size() != data.size();
    return !has_enough_;
  }

  ReadOptions range_;
  Bytes& content_;
  HttpResponse& response_;
  uint64_t asked_;
  std::optional<uint64_t> to_skip_;
  bool has_enough_ = false;
  std::string fault_;
};

bool is_hopeless(CURLcode code) {
  constexpr std::array kCodes = {CURLE_UNSUPPORTED_PROTOCOL, CURLE_URL_MALFORMAT,
                                 CURLE_PEER_FAILED_VERIFICATION, CURLE_SSL_CACERT_BADFILE,
                                 CURLE_TOO_MANY_REDIRECTS};
  return std::ranges::find(kCodes, code) != kCodes.end();
}

std::string range_header(const ReadOptions& range, uint64_t held) {
  const bool open_ended = range.length > UINT64_MAX - range.offset || range.length == UINT64_MAX;
  if (open_ended && range.offset + held == 0) return "";
  const uint64_t first = range.offset + held;
  if (open_ended) return concat("range: bytes=", first, "-");
  return concat("range: bytes=", first, "-", std::max(range.offset + range.length, first + 1) - 1);
}

}  // namespace

HttpClient::Connection::Connection() {
  static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  easy_ = initialised == CURLE_OK ? curl_easy_init() : nullptr;
  multi_ = easy_ != nullptr ? curl_multi_init() : nullptr;
  if (multi_ == nullptr) {
    curl_easy_cleanup(easy_);
    throw IoError("libcurl could not start");
  }
}

HttpClient::Connection::~Connection() {
  curl_multi_remove_handle(multi_, easy_);
  curl_easy_cleanup(easy_);
  curl_multi_cleanup(multi_);
}

Outcome HttpClient::Connection::drive(Seconds stall, RetryBudget& patience, uint64_t held) {
  curl_off_t moved = 0;
  const auto started = Clock::now();
  auto silent_until = deadline_after(stall);
  const auto is_running = [this] {
    const ForkDelay delay;
    int running = 0;
    return curl_multi_perform(multi_, &running) == CURLM_OK && running != 0;
  };
  while (is_running()) {
    curl_off_t down = 0;
    curl_off_t up = 0;
    curl_easy_getinfo(easy_, CURLINFO_SIZE_DOWNLOAD_T, &down);
    curl_easy_getinfo(easy_, CURLINFO_SIZE_UPLOAD_T, &up);
    if (std::exchange(moved, down + up) != down + up) silent_until = deadline_after(stall);
    patience.reached(held + moved);
    if (patience.is_new_upload(up)) note_progress();
    if (Clock::now() > silent_until) return {Outcome::kStalled, "the server went silent"};
    if (patience.left() <= Seconds(0))
      return {Outcome::kStalled, "the server was silent or too slow"};
    check_interrupt();
    Priority::give_way();
    // Thousands of threads that wake often would starve a server on the same machine.
    const auto nap =
        std::clamp<int64_t>((Clock::now() - started) / 4 / std::chrono::milliseconds(1),
                            kInterruptPeriod.count(), 4 * kInterruptPeriod.count());
    curl_multi_poll(multi_, nullptr, 0, static_cast<int>(nap), nullptr);
  }
  int queued = 0;
  const CURLMsg* message = curl_multi_info_read(multi_, &queued);
  const CURLcode code = message != nullptr ? message->data.result : CURLE_FAILED_INIT;
  if (code == CURLE_OK) return {};
  return {is_hopeless(code) ? Outcome::kPermanent : Outcome::kBroken, curl_easy_strerror(code)};
}

Outcome HttpClient::Connection::perform(const HttpRequest& request, const Headers& headers,
                                        const Settings& settings, RetryBudget& patience,
                                        Bytes& content, HttpResponse& response) {
  const bool is_get = request.method == "GET";
  // Empty values stop libcurl from adding its own Expect and Content-Type headers.
  std::vector<std::string> lines = {"expect:",
                                    is_get ? range_header(request.range, content.size()) : ""};
  if (!headers.contains("content-type")) lines.emplace_back("content-type:");
  for (const auto& [name, value] : headers) lines.push_back(concat(name, ": ", value));
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> list(nullptr, curl_slist_free_all);
  for (const std::string& line : lines) {
    if (!line.empty()) list.reset(curl_slist_append(list.release(), line.c_str()));
  }

  Receiver receiver(request, content, response);
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(easy_, option, value); };
  curl_easy_reset(easy_);
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_REDIR_PROTOCOLS_STR,
      lower_case(request.url).starts_with("https:") ? "https" : "http,https");
  set(CURLOPT_FOLLOWLOCATION, settings.follow_redirects ? 1L : 0L);
  set(CURLOPT_MAXREDIRS, 5L);
  set(CURLOPT_PATH_AS_IS, 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TCP_KEEPALIVE, 1L);
  set(CURLOPT_BUFFERSIZE, 256L << 10);
  set(CURLOPT_USERAGENT, concat("weightpulse/", version()).c_str());
  set(CURLOPT_HTTPHEADER, list.get());
  set(CURLOPT_HEADERFUNCTION, Receiver::on_header);
  set(CURLOPT_HEADERDATA, &receiver);
  set(CURLOPT_WRITEFUNCTION, Receiver::on_body);
  set(CURLOPT_WRITEDATA, &receiver);
  if (!settings.ca_file.empty()) set(CURLOPT_CAINFO, settings.ca_file.c_str());
  if (!is_get) set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "PUT" || request.method == "POST") {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : as_text(request.body).data());
  }

  const uint64_t held = content.size();
  curl_multi_add_handle(multi_, easy_);
  // The handle must stop before `receiver` goes, also when interrupted.
  const ScopeExit stop([this] { curl_multi_remove_handle(multi_, easy_); });
  Outcome outcome = drive(settings.stall + request.wait, patience, held);
  patience.reached(content.size());
  if (receiver.has_enough()) return {};
  if (!receiver.fault().empty()) return {Outcome::kBroken, receiver.fault()};
  return outcome;
}

}  // namespace weightpulse
