#include "serve/listener.h"

#include <arpa/inet.h>
#include <microhttpd.h>
#include <weightpulse/error.h>

#include <climits>

#include "base/crypto.h"
#include "base/text.h"

namespace weightpulse {
namespace {

// How long a client may take to send the head of a request, or may pause within its body.
constexpr Seconds kRequestTimeout{2};
// A TLS handshake gets more time, since the network may lose packets.
constexpr Seconds kHandshakeTimeout{15};
// A client on a bad network may accept no bytes of a reply for this many seconds, and still
// recover.
constexpr unsigned kLongestStall = 90;
constexpr size_t kSlowestBodyRate = 4096;  // In bytes per second.

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

Address parse_address(const std::string& host, uint16_t port) {
  Address address = {.v6 = {AF_INET6, htons(port)}};
  if (::inet_pton(AF_INET6, host.c_str(), &address.v6.sin6_addr) == 1) return address;
  address.v4 = {AF_INET, htons(port)};
  if (::inet_pton(AF_INET, host.c_str(), &address.v4.sin_addr) == 1) return address;
  if (host == "localhost") return parse_address("127.0.0.1", port);
  throw InvalidArgument(concat("the host ", quote(host), " is not an IP address"));
}

}  // namespace

bool is_loopback(const std::string& host) {
  const Address address = parse_address(host, 0);
  return address.any.sa_family == AF_INET6
             ? IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr)
             : ntohl(address.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

/// One client's connection, and the functions that libmicrohttpd calls for it.
struct Listener::Connection {
  static Connection& of(MHD_Connection* handle) {
    return *static_cast<Connection*>(
        MHD_get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context);
  }

  static void on_open_or_close(Listener* listener, MHD_Connection* handle, Connection** connection,
                               MHD_ConnectionNotificationCode event) {
    const std::scoped_lock lock(listener->mutex_);
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
      *connection = new Connection{
          MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
          !listener->options_.certificate.empty()};
      listener->connections_.insert(*connection);
      listener->make_room();
    } else {
      listener->connections_.erase(*connection);
      delete *connection;
    }
  }

  /// Called for the head of a request, for each piece of its body, and once more at its end.
  static MHD_Result on_request(void* listener, MHD_Connection* handle, const char* path,
                               const char* method, const char* /*version*/, const char* piece,
                               size_t* size, void** /*request_state*/) try {
    Connection& self = of(handle);
    const Clock::time_point owed_since = self.waiting_since.exchange(Clock::time_point::max());
    self.is_in_handshake = false;
    const bool is_head = !self.reply;
    ServerReply& reply = is_head ? self.reply.emplace() : *self.reply;
    if (is_head) {
      reply = static_cast<Listener*>(listener)->options_.handle(self.head_of(handle, method, path));
      // A reply that is queued now leaves the body unread, and closes the connection.
      if (reply.closes_connection && !reply.after_body) return self.send(handle, reply);
    } else if (*size == 0) {
      const bool closes = reply.closes_connection;
      if (reply.after_body) reply = reply.after_body(std::exchange(self.request_body, {}));
      reply.closes_connection |= closes;
      return self.send(handle, reply);
    } else {
      if (reply.after_body) self.request_body.insert(self.request_body.end(), piece, piece + *size);
      // Each piece buys time by its size, so a body that only trickles in is cut off.
      const auto earned =
          std::chrono::microseconds(std::exchange(*size, 0) * 1'000'000 / kSlowestBodyRate);
      self.waiting_since = std::min<Clock::time_point>(Clock::now(), owed_since + earned);
      return MHD_YES;
    }
    self.waiting_since = Clock::now();
    return MHD_YES;
  } catch (const std::exception&) {
    return MHD_NO;
  }

  static void on_reply_sent(void* /*unused*/, MHD_Connection* handle, void** /*request_state*/,
                            MHD_RequestTerminationCode /*reason*/) {
    of(handle).reply.reset();
    of(handle).waiting_since = Clock::now();
  }

  static ssize_t on_room_for_body(void* connection, uint64_t at, char* out, size_t room) try {
    Connection& self = *static_cast<Connection*>(connection);
    std::vector<ServerReply::Part>& parts = self.reply.value().body;
    while (at - self.part_start == parts.front()->size()) {
      self.part_start = at;
      parts.erase(parts.begin());
      if (parts.empty()) parts.push_back(self.reply.value().next_part());
      if (parts.front()->size() == 0) return MHD_CONTENT_READER_END_OF_STREAM;
    }
    const size_t size = std::min(room, parts.front()->size() - (at - self.part_start));
    parts.front()->read(at - self.part_start, {reinterpret_cast<uint8_t*>(out), size});
    return static_cast<ssize_t>(size);
  } catch (const std::exception&) {
    return MHD_CONTENT_READER_END_WITH_ERROR;
  }

  ServerRequest head_of(MHD_Connection* handle, std::string_view method, std::string_view path) {
    while (path.starts_with("//")) path.remove_prefix(1);
    const auto header = [handle](const char* name) -> std::string_view {
      const char* value = MHD_lookup_connection_value(handle, MHD_HEADER_KIND, name);
      return value != nullptr ? value : "";
    };
    char* password = nullptr;
    MHD_free(MHD_basic_auth_get_username_password(handle, &password));
    const std::shared_ptr<char> owner(password, MHD_free);
    return {method, path, header, password != nullptr ? password : "", state};
  }

  MHD_Result send(MHD_Connection* handle, ServerReply& answer) {
    uint64_t size = 0;
    for (const ServerReply::Part& part : answer.body) size += part->size();
    part_start = 0;
    const std::shared_ptr<MHD_Response> response(
        MHD_create_response_from_callback(answer.next_part ? MHD_SIZE_UNKNOWN : size, kPieceBytes,
                                          on_room_for_body, this, nullptr),
        MHD_destroy_response);
    if (!response) return MHD_NO;
    answer.headers["X-Content-Type-Options"] = "nosniff";
    if (answer.closes_connection) answer.headers["Connection"] = "close";
    for (const auto& [name, value] : answer.headers)
      MHD_add_response_header(response.get(), name.c_str(), value.c_str());
    return MHD_queue_response(handle, answer.status, response.get());
  }

  const int socket;
  std::atomic<bool> is_in_handshake;
  /// When the server began to wait for more of a request from this client. While a reply is being
  /// made or sent, the server waits for nothing, and the value is `time_point::max()`.
  std::atomic<Clock::time_point> waiting_since = Clock::now();
  std::shared_ptr<void> state = {};
  std::optional<ServerReply> reply = {};
  Bytes request_body = {};
  uint64_t part_start = 0;  ///< Where the reply's first unsent part starts within its body.
};

Listener::Listener(Options options) : options_(std::move(options)) {
  const Address address = parse_address(options_.host, options_.port);
  const bool is_v6 = address.any.sa_family == AF_INET6;
  const bool has_tls = !options_.certificate.empty();
  if (!has_tls && !options_.key.empty()) throw InvalidArgument("a TLS key needs its certificate");
  const fs::path& key_path = options_.key.empty() ? options_.certificate : options_.key;
  const auto read_pem = [&](const fs::path& path) {
    return std::string(has_tls ? as_text(File::open(local_path(path)).read_all()) : "");
  };
  const std::string chain = read_pem(options_.certificate);
  const std::string key = read_pem(key_path);
  if (has_tls && !is_key_pair(chain, key)) {
    throw InvalidArgument(concat(options_.certificate, " and ", key_path,
                                 " are not a matching pair in PEM, with no passphrase"));
  }
  const unsigned flags = MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION |
                         MHD_USE_ITC | (is_v6 ? MHD_USE_IPv6 : 0) | (has_tls ? MHD_USE_TLS : 0);
  // clang-format off
  daemon_ = {MHD_start_daemon(flags, options_.port, nullptr, nullptr, Connection::on_request, this,
      MHD_OPTION_SOCK_ADDR, &address.any,
      MHD_OPTION_LISTEN_BACKLOG_SIZE, 4096U,
      MHD_OPTION_CONNECTION_LIMIT, UINT_MAX,  // `make_room` keeps to the limit.
      MHD_OPTION_CONNECTION_TIMEOUT, kLongestStall,
      MHD_OPTION_NOTIFY_CONNECTION, Connection::on_open_or_close, this,
      MHD_OPTION_NOTIFY_COMPLETED, Connection::on_reply_sent, nullptr,
      MHD_OPTION_HTTPS_MEM_CERT, chain.c_str(),
      MHD_OPTION_HTTPS_MEM_KEY, key.c_str(),
      MHD_OPTION_HTTPS_PRIORITIES, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1",
      MHD_OPTION_END), MHD_stop_daemon};
  // clang-format on
  const std::string host = is_v6                          ? concat("[", options_.host, "]")
                           : options_.host == "localhost" ? "127.0.0.1"
                                                          : options_.host;
  if (!daemon_)
    throw IoError(concat("cannot listen on ", host, ":", options_.port, "; is the port taken?"));
  url_ = concat(has_tls ? "https://" : "http://", host, ":",
                MHD_get_daemon_info(daemon_.get(), MHD_DAEMON_INFO_BIND_PORT)->port);
  watchdog_.emplace([this] { close_slow_requests(); });
}

void Listener::make_room() {
  if (connections_.size() <= options_.connections) return;
  const auto idlest = std::ranges::min_element(
      connections_, {}, [](const Connection* each) { return each->waiting_since.load(); });
  ::shutdown((*idlest)->socket, SHUT_RDWR);
  connections_.erase(idlest);
}

void Listener::close_slow_requests() {
  for (;; pause_for(kRequestTimeout / 4)) {
    const std::scoped_lock lock(mutex_);
    for (const Connection* connection : connections_) {
      const Seconds limit = connection->is_in_handshake ? kHandshakeTimeout : kRequestTimeout;
      if (Clock::now() - connection->waiting_since.load() > limit)
        ::shutdown(connection->socket, SHUT_RDWR);
    }
  }
}

}  // namespace weightpulse
