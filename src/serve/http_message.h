#pragma once

#include <weightpulse/store.h>

#include <map>

#include "base/spool.h"

namespace weightpulse {

/// How much of a reply's body a connection holds in memory at a time.
inline constexpr uint64_t kPieceBytes = 32 << 10;

/// The head of an HTTP request that a server has received.
struct ServerRequest {
  std::string_view method;
  std::string_view path;  ///< Percent-decoded, but any ".." is left in the path.
  /// Gives the value of a header, which is empty if the header is absent.
  std::function<std::string_view(const char* name)> header;
  std::string password;  ///< From Basic authentication, which is how a browser gives a token.
  /// The handler may leave an object here, to be destroyed when the connection ends.
  std::shared_ptr<void>& connection_state;
};

/// A server's answer to an HTTP request.
struct ServerReply {
  using Fields = std::map<std::string, std::string>;
  using Part = std::shared_ptr<const Blob>;

  unsigned status = 200;
  Fields headers = {};
  std::vector<Part> body = {};
  /// If set, the body goes on with the parts that this function gives, up to the first empty one.
  /// An exception ends the connection, so that a reply that was cut short cannot pass for whole.
  std::function<Part()> next_part = {};
  bool closes_connection = false;
  /// If set, the request's body is read and passed to this function, which gives the real reply.
  std::function<ServerReply(ByteView)> after_body = {};

  static ServerReply of_bytes(unsigned status, ByteView bytes, Fields headers);
  static ServerReply of_text(unsigned status, std::string_view text, Fields headers = {});
  /// A reply in text that also closes the connection.
  static ServerReply refusal(unsigned status, std::string_view text, Fields headers = {});
};

/// Parses a Range header that names one range, with both ends, of at most `most` bytes. Returns
/// nullopt for any other header, which HTTP lets a server answer with the whole object.
std::optional<ReadOptions> parse_range(std::string_view text, uint64_t most);

}  // namespace weightpulse
