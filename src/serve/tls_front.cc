#include "serve/tls_front.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <weightpulse/error.h>

#include <array>
#include <csignal>
#include <list>

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "serve/exchange.h"

namespace weightpulse {
namespace {

constexpr int kPollMilliseconds = 100;
// Longer than the longest poll.
constexpr Seconds kLongestIdle{90};

int socket_of(BIO* bio) { return static_cast<int>(BIO_get_fd(bio, nullptr)); }

std::string take_ssl_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown cause";
}

/// One direction of a connection.
struct Lane {
  enum Outcome : uint8_t { kMoved, kBlocked, kEnded };

  /// Adds to `waits` what it is blocked by.
  Outcome step(std::vector<pollfd>& waits) {
    const bool is_reading = rest.empty();
    BIO* bio = is_reading ? from : to;
    const int count = is_reading ? BIO_read(bio, buffer.data(), static_cast<int>(buffer.size()))
                                 : BIO_write(bio, rest.data(), static_cast<int>(rest.size()));
    if (count > 0) {
      rest = is_reading ? ByteView(buffer).first(count) : rest.subspan(count);
      return kMoved;
    }
    if (BIO_should_retry(bio) == 0) return kEnded;
    waits.push_back(
        {socket_of(bio), static_cast<short>(BIO_should_write(bio) != 0 ? POLLOUT : POLLIN), 0});
    return kBlocked;
  }

  BIO* from;
  BIO* to;
  std::array<uint8_t, 16 << 10> buffer = {};
  ByteView rest = {};
};

}  // namespace

TlsFront::TlsFront(const std::string& address, const fs::path& certificate, const fs::path& key,
                   std::string inner_address, uint64_t connections)
    : inner_address_(std::move(inner_address)),
      context_(SSL_CTX_new(TLS_server_method()), SSL_CTX_free),
      acceptor_(BIO_new_accept(address.c_str()), BIO_free) {
  const File chain = File::open(expand_home(certificate));
  const File secret = File::open(expand_home(key.empty() ? certificate : key));
  SSL_CTX* context = context_.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // Otherwise a key with a passphrase would have OpenSSL ask at the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(context, chain.path().c_str()) != 1 ||
      SSL_CTX_use_PrivateKey_file(context, secret.path().c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    throw InvalidArgument(
        concat(chain.path(), " and ", secret.path(),
               " are not a matching pair in PEM, with no passphrase: ", take_ssl_error()));
  }
  BIO_set_bind_mode(acceptor_.get(), BIO_SOCK_REUSEADDR | BIO_SOCK_NONBLOCK);
  if (BIO_do_accept(acceptor_.get()) != 1)
    throw IoError(concat("cannot listen on ", address, "; is the port taken? ", take_ssl_error()));
  ::fcntl(socket_of(acceptor_.get()), F_SETFD, FD_CLOEXEC);
  task_.emplace([this, connections] { accept_all(connections); });
}

std::string TlsFront::port() const { return BIO_get_accept_port(acceptor_.get()); }

void TlsFront::accept_all(uint64_t connections) {
  // The threads that start from here inherit this, so a client that has gone is only an error.
  sigset_t broken_pipe;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
  const auto cancel_all = [](std::list<Task>* all) { std::ranges::for_each(*all, &Task::cancel); };
  std::list<Task> tasks;
  const std::unique_ptr<std::list<Task>, decltype(cancel_all)> together(&tasks, cancel_all);
  for (pollfd wait = {socket_of(acceptor_.get()), POLLIN, 0};; check_interrupt()) {
    tasks.remove_if([](Task& task) { return task.wait(Seconds(0)); });
    is_full_ = tasks.size() >= connections;
    if (::poll(&wait, 1, kPollMilliseconds) <= 0) continue;
    const int client =
        is_full_ ? -1 : ::accept4(wait.fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    try {
      if (client >= 0) tasks.emplace_back([this, client] { serve(client); });
    } catch (const std::system_error&) {
      ::close(client);
    }
    if (client < 0) pause_for(Seconds(0.01));
  }
}

void TlsFront::serve(int client) const {
  const std::shared_ptr<BIO> outer(
      BIO_push(BIO_new_ssl(context_.get(), 0), BIO_new_socket(client, BIO_CLOSE)), BIO_free_all);
  const std::shared_ptr<BIO> inner(BIO_new_connect(inner_address_.c_str()), BIO_free);
  if (!outer || !inner) return;
  BIO_set_tcp_ndelay(client, 1);
  Lane request = {outer.get(), inner.get()};
  // Until its request begins, a client takes no thread of the server. Its handshake may be slow,
  // unless others are waiting for its place here.
  for (const auto accepted = Clock::now(); request.rest.empty(); check_interrupt()) {
    std::vector<pollfd> waits;
    const Seconds patience = is_full_ ? kRequestTimeout : kLongestIdle;
    if (request.step(waits) == Lane::kEnded) return;
    if (!waits.empty() && Clock::now() - accepted > patience) return;
    if (!waits.empty()) ::poll(waits.data(), waits.size(), kPollMilliseconds);
  }
  if (BIO_do_connect(inner.get()) != 1) return;
  BIO_socket_nbio(socket_of(inner.get()), 1);
  BIO_set_tcp_ndelay(socket_of(inner.get()), 1);
  Lane reply = {inner.get(), outer.get()};
  for (auto moved = Clock::now(); Clock::now() - moved < kLongestIdle; check_interrupt()) {
    std::vector<pollfd> waits;
    // The reply goes first, since the server may refuse a request before reading all of it.
    Lane::Outcome outcome = reply.step(waits);
    if (outcome == Lane::kBlocked) outcome = request.step(waits);
    if (outcome == Lane::kEnded) return;
    if (outcome == Lane::kMoved) moved = Clock::now();
    if (outcome == Lane::kBlocked) ::poll(waits.data(), waits.size(), kPollMilliseconds);
  }
}

}  // namespace weightpulse
