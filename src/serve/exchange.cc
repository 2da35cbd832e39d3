#include "serve/exchange.h"

#include <civetweb.h>
#include <openssl/evp.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

// A bad link may take none of a reply for this long, and still recover.
constexpr Seconds kLongestStall{60};

}  // namespace

std::string_view Exchange::method() const {
  return mg_get_request_info(connection_)->request_method;
}

std::string_view Exchange::path() const {
  // CivetWeb's cleaned path drops the dots at the end of a name, which a tag may have.
  const char* raw = mg_get_request_info(connection_)->local_uri_raw;
  std::string_view path = raw != nullptr ? raw : "";
  while (path.starts_with("//")) path.remove_prefix(1);
  return path;
}

std::string_view Exchange::header(const char* name) const {
  const char* value = mg_get_header(connection_, name);
  return value != nullptr ? value : "";
}

std::string Exchange::password() const {
  const std::string_view given = header("Authorization");
  if (!given.starts_with("Basic ")) return "";
  const ByteView coded = as_bytes(given.substr(6));
  Bytes plain(coded.size() + 1);
  EVP_DecodeBlock(plain.data(), coded.data(), static_cast<int>(coded.size()));
  const std::string_view text = as_text(plain).substr(0, as_text(plain).find('\0'));
  return std::string(text.substr(text.find(':') + 1));
}

Bytes Exchange::read_body(uint64_t size) {
  Bytes body(size);
  for (uint64_t at = 0; at < size;) {
    const int count = mg_read(connection_, &body[at], size - at);
    if (count <= 0) throw CorruptData("the request was cut short");
    at += count;
  }
  return body;
}

std::optional<ReadOptions> parse_range(std::string_view text, uint64_t most) {
  if (!text.starts_with("bytes=")) return std::nullopt;
  const std::vector<std::string_view> ends = split(text.substr(6), '-');
  const std::optional<uint64_t> first = parse_number(ends[0]);
  const std::optional<uint64_t> last = parse_number(ends.back());
  if (ends.size() != 2 || !first || !last || *last < *first || *last - *first >= most ||
      *last > INT64_MAX)
    return std::nullopt;
  return ReadOptions{*first, *last - *first + 1};
}

/// CivetWeb gives up on a write after kRequestTimeout too, and does not say why. A write that fails
/// much sooner has lost its connection.
bool Exchange::write(std::string_view bytes) {
  for (auto moved = Clock::now(); !bytes.empty();) {
    const auto started = Clock::now();
    const int count = mg_write(connection_, bytes.data(), bytes.size());
    if (count > 0) {
      bytes.remove_prefix(count);
      moved = Clock::now();
    } else if (Clock::now() - started < kRequestTimeout / 2 ||
               Clock::now() - moved > kLongestStall) {
      close_after();
      return false;
    }
  }
  return true;
}

void Exchange::start(int status, const std::string& headers) {
  replied_ = true;
  write(concat("HTTP/1.1 ", status, " ", mg_get_response_code_text(connection_, status), "\r\n",
               "X-Content-Type-Options: nosniff\r\n", is_last_ ? "Connection: close\r\n" : "",
               headers, "\r\n"));
}

void Exchange::reply(int status, ByteView body, const std::string& headers) {
  start(status, status == 304 ? headers : concat(headers, "Content-Length: ", body.size(), "\r\n"));
  if (method() != "HEAD") write(as_text(body));
}

void Exchange::reply_text(int status, std::string_view text, const std::string& headers) {
  reply(status, as_bytes(text),
        headers + "Content-Type: text/plain; charset=utf-8\r\nCache-Control: no-store\r\n");
}

bool Exchange::write_in_pieces(const Blob& part) {
  for (uint64_t offset = 0; offset < part.size(); offset += kPieceBytes) {
    if (!write(as_text(read_range(part, {offset, kPieceBytes})))) return false;
  }
  return true;
}

void Exchange::reply_parts(int status, std::span<const std::shared_ptr<const Blob>> parts,
                           const std::string& headers) {
  uint64_t size = 0;
  for (const auto& part : parts) size += part->size();
  start(status, concat(headers, "Content-Length: ", size, "\r\n"));
  if (method() == "HEAD") return;
  for (const auto& part : parts) {
    if (!write_in_pieces(*part)) return;
  }
}

void Exchange::reply_chunked(const std::function<std::shared_ptr<const Blob>()>& next,
                             const std::string& headers) {
  start(200, headers + "Transfer-Encoding: chunked\r\n");
  for (bool more = method() != "HEAD"; more;) {
    const std::shared_ptr<const Blob> part = next();
    const bool is_sent =
        write(concat(std::hex, part->size(), "\r\n")) && write_in_pieces(*part) && write("\r\n");
    more = is_sent && part->size() != 0;
  }
}

void Exchange::close_after() {
  is_last_ = true;
  mg_disable_connection_keep_alive(connection_);
}

}  // namespace weightpulse
