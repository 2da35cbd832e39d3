#pragma once

#include <weightpulse/store.h>

struct mg_connection;

namespace weightpulse {

/// How much of a reply is held in memory at a time.
inline constexpr uint64_t kPieceBytes = 32 << 10;

/// How long a client may take to send the head of a request, or pause within its body. It holds a
/// thread meanwhile.
inline constexpr std::chrono::milliseconds kRequestTimeout{2000};

/// The one byte range of a Range header, if it has both ends and is at most `most` bytes. Any other
/// may be answered with the whole object.
std::optional<ReadOptions> parse_range(std::string_view text, uint64_t most);

/// One HTTP request and its reply.
class Exchange {
 public:
  explicit Exchange(mg_connection* connection) : connection_(connection) {}

  std::string_view method() const;
  /// Decoded, but with any ".." left in it.
  std::string_view path() const;
  /// Empty if it is absent.
  std::string_view header(const char* name) const;
  /// The password of any Basic authorisation, which is how a browser gives one.
  std::string password() const;
  /// Throws CorruptData if it ends early or stalls.
  Bytes read_body(uint64_t size);

  /// `headers` are whole lines.
  void reply(int status, ByteView body, const std::string& headers = "");
  void reply_text(int status, std::string_view text, const std::string& headers = "");
  /// These two hold only a small piece at a time, however slowly the client reads.
  void reply_parts(int status, std::span<const std::shared_ptr<const Blob>> parts,
                   const std::string& headers);
  /// Sends parts until `next` gives an empty one.
  void reply_chunked(const std::function<std::shared_ptr<const Blob>()>& next,
                     const std::string& headers);
  bool has_replied() const { return replied_; }
  /// Ends the connection after this reply. One that was cut short then cannot pass for whole.
  void close_after();

 private:
  void start(int status, const std::string& headers);
  /// Returns false, and ends the connection, unless all of `bytes` were sent.
  bool write(std::string_view bytes);
  bool write_in_pieces(const Blob& part);

  mg_connection* connection_;
  bool replied_ = false;
  bool is_last_ = false;
};

}  // namespace weightpulse
