#include <civetweb.h>
#include <weightpulse/error.h>
#include <weightpulse/server.h>

#include <utility>

#include "base/clock.h"
#include "base/crypto.h"
#include "base/text.h"
#include "serve/chunk_cache.h"
#include "serve/exchange.h"
#include "serve/head_watcher.h"
#include "store/stores.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr uint64_t kMaxWaitSeconds = 60;
constexpr std::chrono::seconds kCatalogLifetime{1};
// These threads tell connections past the limit so, which would otherwise wait in silence.
constexpr unsigned kRefusingThreads = 8;

/// A connection keeps one thread from start to end.
thread_local bool is_admitted = false;

}  // namespace

class Server::Impl {
 public:
  Impl(std::shared_ptr<Store> store, const ServerOptions& options)
      : store_(std::move(store)), options_(options), watcher_(*store_, metrics_, options.warn) {
    if (!store_->is_local())
      cache_.emplace(*store_, options.cache_folder, options.cache_bytes, metrics_);
    listen();
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    stopping_ = true;
    watcher_.stop();
    mg_stop(context_);
  }

  const std::string& url() const { return url_; }

 private:
  void listen() {
    [[maybe_unused]] static const unsigned initialised = mg_init_library(0);
    std::string host = options_.host == "localhost" ? "127.0.0.1" : options_.host;
    if (host.empty() || host.find_first_not_of("0123456789abcdefABCDEF.:") != std::string::npos) {
      throw InvalidArgument(concat("the host ", quote(host), " is not an IP address"));
    }
    if (host.find(':') != std::string::npos) host = concat("[", host, "]");
    const std::string address = concat(host, ":", options_.port);
    const std::string threads = concat(uint64_t{options_.connections} + kRefusingThreads);
    // Each connection has a thread, so an idle one is closed soon.
    std::array settings = {"listening_ports",
                           address.c_str(),
                           "num_threads",
                           threads.c_str(),
                           "listen_backlog",
                           "4096",
                           "connection_queue",
                           "4096",
                           "tcp_nodelay",
                           "1",
                           "enable_keep_alive",
                           "yes",
                           "keep_alive_timeout_ms",
                           "2000",
                           "request_timeout_ms",
                           "60000",
                           static_cast<const char*>(nullptr)};
    mg_callbacks callbacks = {};
    callbacks.begin_request = [](mg_connection* connection) {
      static_cast<Impl*>(mg_get_request_info(connection)->user_data)->handle(Exchange(connection));
      return 200;
    };
    callbacks.connection_close = [](const mg_connection* connection) {
      if (std::exchange(is_admitted, false))
        --static_cast<Impl*>(mg_get_user_data(mg_get_context(connection)))->admitted_;
    };
    context_ = mg_start(&callbacks, this, settings.data());
    if (context_ == nullptr) {
      throw IoError(
          concat("cannot listen on ", address, " with ", threads, " threads; is the port taken?"));
    }
    mg_server_port port = {};
    mg_get_server_ports(context_, 1, &port);
    url_ = concat("http://", host, ":", port.port);
  }

  void handle(Exchange exchange) noexcept {
    try {
      const InterruptScope scope([this] {
        if (stopping_) throw Cancelled("the server is stopping");
      });
      ++metrics_.requests;
      route(exchange);
    } catch (const std::exception& error) {
      ++metrics_.upstream_errors;
      if (options_.warn && !stopping_) options_.warn(error.what());
      // The cause may name paths and buckets, which are not the client's business.
      if (!exchange.has_replied())
        exchange.reply_text(502, "the store behind this server failed\n");
      exchange.abandon();
    }
  }

  bool admit() {
    if (!is_admitted) {
      is_admitted = ++admitted_ <= options_.connections;
      if (!is_admitted) --admitted_;
    }
    return is_admitted;
  }

  void route(Exchange& exchange) {
    const std::string_view path = exchange.path();
    const std::string key(path.substr(path.empty() ? 0 : 1));
    if (!admit()) {
      ++metrics_.refused;
      exchange.reply_text(
          503, concat("this server is at its limit of ", options_.connections, " connections\n"),
          "Retry-After: 1\r\nConnection: close\r\n");
      exchange.abandon();
    } else if (exchange.method() != "GET" && exchange.method() != "HEAD") {
      exchange.reply_text(405, "this server is read-only\n",
                          "Allow: GET, HEAD\r\nConnection: close\r\n");
      exchange.abandon();
    } else if (key == "health") {
      const bool healthy = watcher_.healthy();
      exchange.reply_text(healthy ? 200 : 503, healthy ? "ok\n" : "the store is not answering\n");
    } else if (!options_.token.empty() &&
               !same_secret(exchange.header("Authorization"), "Bearer " + options_.token)) {
      ++metrics_.refused;
      exchange.reply_text(401, "this server needs a bearer token\n",
                          "WWW-Authenticate: Bearer\r\n");
    } else if (key == "metrics") {
      exchange.reply_text(200, metrics_.render());
    } else if (key == key_names::kHead) {
      serve_head(exchange);
    } else if (key == key_names::kCatalogHead || key_names::number_of(key)) {
      serve_object(exchange, key);
    } else {
      exchange.reply_text(404, "not found\n");
    }
  }

  void serve_head(Exchange& exchange) {
    const std::string_view prefer = exchange.header("Prefer");
    const uint64_t wait =
        std::min(kMaxWaitSeconds,
                 prefer.starts_with("wait=") ? parse_number(prefer.substr(5)).value_or(0) : 0);
    const std::string known(exchange.header("If-None-Match"));
    const auto leave = [](Metrics* metrics) { --metrics->waiting; };
    ++metrics_.waiting;
    const std::unique_ptr<Metrics, decltype(leave)> waiting(&metrics_, leave);
    const HeadWatcher::Head head = watcher_.wait(known, Seconds(wait));
    const std::string applied = concat("Preference-Applied: wait=", wait, "\r\n");
    const std::string headers =
        concat(applied, "Cache-Control: no-cache\r\nETag: ", head.tag, "\r\n");
    if (!head.bytes) {
      exchange.reply_text(404, "nothing has been published\n", applied);
    } else if (head.tag == known) {
      exchange.reply(304, {}, headers);
    } else {
      metrics_.sent_bytes += head.bytes->size();
      exchange.reply(200, *head.bytes, headers);
    }
  }

  void serve_object(Exchange& exchange, const std::string& key) {
    const bool immutable = key != key_names::kCatalogHead;
    // A subscriber that got bad bytes asks again with no-cache.
    Clock::time_point not_before = Clock::time_point::min();
    if (exchange.header("Cache-Control") == "no-cache") not_before = Clock::now();
    if (!immutable) not_before = Clock::now() - kCatalogLifetime;
    const auto read = [&](uint64_t offset, uint64_t length) {
      std::optional<Bytes> bytes = cache_ ? cache_->get(key, offset, length, not_before)
                                          : store_->get(key, {offset, length});
      if (bytes) metrics_.sent_bytes += bytes->size();
      return bytes;
    };
    const std::optional<ReadOptions> range = parse_range(exchange.header("Range"), 2 * kChunkBytes);
    std::optional<Bytes> bytes = range ? read(range->offset, range->length) : read(0, kChunkBytes);
    const std::string headers =
        concat("Content-Type: application/octet-stream\r\nAccept-Ranges: bytes\r\n",
               immutable ? "" : "Cache-Control: no-cache\r\n");
    if (!bytes) {
      exchange.reply_text(404, "not found\n");
    } else if (range && bytes->empty()) {
      exchange.reply(416, {});
    } else if (range) {
      exchange.reply(206, *bytes,
                     concat(headers, "Content-Range: bytes ", range->offset, "-",
                            range->offset + bytes->size() - 1, "/*\r\n"));
    } else if (bytes->size() < kChunkBytes) {
      exchange.reply(200, *bytes, headers);
    } else {
      uint64_t sent = 0;
      exchange.reply_chunked(
          [&] {
            if (sent != 0) bytes = read(sent, kChunkBytes);
            if (!bytes)
              throw NotFound(concat(quote(key), " was deleted while it was being served"));
            sent += bytes->size();
            return std::move(*bytes);
          },
          headers);
    }
  }

  std::shared_ptr<Store> store_;
  ServerOptions options_;
  Metrics metrics_;
  HeadWatcher watcher_;
  std::optional<ChunkCache> cache_;
  std::atomic<unsigned> admitted_ = 0;
  std::atomic<bool> stopping_ = false;
  mg_context* context_ = nullptr;
  std::string url_;
};

Server::Server(std::shared_ptr<Store> store, const ServerOptions& options) {
  if (!store) throw InvalidArgument("the store is null");
  if (options.connections == 0) throw InvalidArgument("a server needs at least one connection");
  impl_ = std::make_unique<Impl>(std::move(store), options);
}

Server::~Server() = default;

void Server::wait() {
  while (true) pause_for(Seconds(60));
}

std::string Server::url() const { return impl_->url(); }

}  // namespace weightpulse
