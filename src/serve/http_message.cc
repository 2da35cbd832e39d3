#include "serve/http_message.h"

#include "base/text.h"

namespace weightpulse {

ServerReply ServerReply::of_bytes(unsigned status, ByteView bytes, Fields headers) {
  return {status, std::move(headers), {std::make_shared<Spool>(Bytes(bytes.begin(), bytes.end()))}};
}

ServerReply ServerReply::of_text(unsigned status, std::string_view text, Fields headers) {
  headers.insert({{"Content-Type", "text/plain; charset=utf-8"}, {"Cache-Control", "no-store"}});
  return of_bytes(status, as_bytes(text), std::move(headers));
}

ServerReply ServerReply::refusal(unsigned status, std::string_view text, Fields headers) {
  ServerReply reply = of_text(status, text, std::move(headers));
  reply.closes_connection = true;
  return reply;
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

}  // namespace weightpulse
