#pragma once

#include <weightpulse/store.h>

struct mg_connection;

namespace weightpulse {

/// The one byte range of a Range header, if it has both ends and is at most `most` bytes. Any other
/// may be answered with the whole object.
std::optional<ReadOptions> parse_range(std::string_view text, uint64_t most);

/// One HTTP request and its reply.
class Exchange {
 public:
  explicit Exchange(mg_connection* connection) : connection_(connection) {}

  std::string_view method() const;
  std::string_view path() const;
  /// Empty if it is absent.
  std::string_view header(const char* name) const;

  /// `headers` are whole lines.
  void reply(int status, ByteView body, const std::string& headers = "");
  void reply_text(int status, std::string_view text, const std::string& headers = "");
  /// Sends chunks until `next` gives an empty one.
  void reply_chunked(const std::function<Bytes()>& next, const std::string& headers);
  bool has_replied() const { return replied_; }
  /// Ends the connection, so that a reply that was cut short cannot pass for a whole one.
  void abandon();

 private:
  void start(int status, const std::string& headers);
  bool write(std::string_view bytes);

  mg_connection* connection_;
  bool replied_ = false;
};

}  // namespace weightpulse
