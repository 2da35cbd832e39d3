#pragma once

#include <weightpulse/store.h>

struct mg_connection;

namespace weightpulse {

/// One HTTP request and its reply.
class Exchange {
 public:
  explicit Exchange(mg_connection* connection) : connection_(connection) {}

  std::string_view method() const;
  std::string_view path() const;
  /// Empty if it is absent.
  std::string_view header(const char* name) const;
  /// The one byte range that is asked for, if it has both ends and is at most `most`
  /// bytes. Any other may be answered with the whole object.
  std::optional<ReadOptions> range(uint64_t most) const;

  /// `headers` are whole lines.
  void reply(int status, ByteView body, const std::string& headers = "");
  void reply_text(int status, std::string_view text, const std::string& headers = "");
  /// Sends pieces until `next` gives an empty one.
  void reply_in_pieces(const std::function<Bytes()>& next, const std::string& headers);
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
