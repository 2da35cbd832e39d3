#include <weightpulse/error.h>
#include <weightpulse/server.h>

#include <utility>

#include "base/clock.h"
#include "base/crypto.h"
#include "base/text.h"
#include "serve/admission.h"
#include "serve/chunk_cache.h"
#include "serve/fleet_desk.h"
#include "serve/listener.h"
#include "serve/local_reader.h"
#include "store/stores.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr uint64_t kMaxWaitSeconds = 60;
// These answer /health, and tell connections past the limit so, which would otherwise wait in
// silence.
constexpr unsigned kSpareThreads = 16;

/// A connection keeps one thread from start to end.
thread_local bool is_admitted = false;

}  // namespace

class Server::Impl {
 public:
  Impl(const std::shared_ptr<Store>& store, const ServerOptions& options)
      : options_(options),
        store_(store, options.warn),
        failures_(options.warn),
        local_(store_),
        cache_(open_cache()),
        watcher_(store_, cache_.get(), metrics_),
        fleet_(store, watcher_, options),
        admission_(options.connections),
        listener_({options.host, options.port, uint64_t{options.connections} + kSpareThreads,
                   options.tls_certificate, options.tls_key,
                   [this](Exchange exchange) { handle(exchange); },
                   [this] {
                     if (std::exchange(is_admitted, false)) admission_.release();
                   }}) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    stopping_ = true;
    watcher_.stop();
  }

  const std::string& url() const { return listener_.url(); }

 private:
  std::unique_ptr<ChunkCache> open_cache() {
    if (store_.is_local()) return nullptr;
    const auto is_away = [this] { return store_.time_away() >= MonitoredStore::kBriefOutage; };
    return std::make_unique<ChunkCache>(store_, is_away, options_, metrics_);
  }

  void handle(Exchange exchange) noexcept {
    try {
      const InterruptScope scope([this] {
        if (stopping_) throw Cancelled("the server is stopping");
      });
      ++metrics_.requests;
      route(exchange);
    } catch (const Unavailable&) {
      if (exchange.has_replied()) {
        exchange.close_after();
      } else {
        exchange.reply_text(404, "not in the cache, and the store is not answering\n",
                            concat(kAwayHeader, ": 1\r\n"));
      }
    } catch (const std::exception& error) {
      ++metrics_.upstream_errors;
      if (!stopping_) failures_.report(error.what(), error.what());
      exchange.close_after();
      // The cause may name paths and buckets, which are not the client's business.
      if (!exchange.has_replied())
        exchange.reply_text(502, "the store behind this server failed\n");
    }
  }

  void route(Exchange& exchange) {
    const std::string_view path = exchange.path();
    const std::string key(path.substr(path.empty() ? 0 : 1));
    const bool is_report = exchange.method() == "PUT" && is_report_key(key);
    // Being full is not being unhealthy, and a report must not keep a worker out, so these need no
    // place.
    const bool is_probe = key == "health" || key == "metrics" || is_report;
    if (!is_admitted && !is_probe) is_admitted = admission_.admit();
    // A worker has one long poll. Its other connections must not sit idle while others wait.
    if (!is_admitted || (key != key_names::kHead && admission_.is_crowded()))
      exchange.close_after();

    if (!is_admitted && !is_probe) {
      ++metrics_.refused;
      exchange.reply_text(
          503, concat("this server is at its limit of ", options_.connections, " connections\n"),
          "Retry-After: 1\r\n");
    } else if (exchange.method() != "GET" && exchange.method() != "HEAD" && !is_report) {
      exchange.close_after();
      exchange.reply_text(405, "this server is read-only\n", "Allow: GET, HEAD\r\n");
    } else if (key == "health") {
      const bool is_up = watcher_.is_store_up();
      exchange.reply_text(is_up ? 200 : 503,
                          is_up    ? "ok\n"
                          : cache_ ? "the upstream store is not answering; serving from the cache\n"
                                   : "the store is not answering\n");
    } else if (!has_token(exchange, key.empty())) {
      ++metrics_.refused;
      // Otherwise a client with no token would keep its place.
      exchange.close_after();
      exchange.reply_text(401, "this server needs a bearer token\n",
                          key.empty() ? "WWW-Authenticate: Basic realm=\"weightpulse\"\r\n"
                                      : "WWW-Authenticate: Bearer\r\n");
    } else if (is_report) {
      fleet_.take_reports(exchange);
    } else {
      serve_key(exchange, key);
    }
  }

  bool has_token(const Exchange& exchange, bool is_page) const {
    return options_.token.empty() ||
           same_secret(exchange.header("Authorization"), "Bearer " + options_.token) ||
           (is_page && same_secret(exchange.password(), options_.token));
  }

  void serve_key(Exchange& exchange, const std::string& key) {
    if (key.empty()) {
      fleet_.serve_page(exchange);
    } else if (key == "metrics") {
      exchange.reply_text(200, metrics_.render(watcher_.is_store_up()) + fleet_.metrics());
    } else if (key == kAllReportsKey) {
      fleet_.serve_reports(exchange);
    } else if (key == key_names::kHead) {
      serve_head(exchange);
    } else if (key == key_names::kCatalogHead || key == key_names::kTagList ||
               key_names::is_tag(key) || key_names::number_of(key)) {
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
    // A subscriber that got bad bytes asks again with no-cache.
    const ChunkCache::Moment asked = cache_ ? cache_->now() : ChunkCache::Moment();
    const bool afresh = exchange.header("Cache-Control") == "no-cache";
    const std::optional<ReadOptions> range = parse_range(exchange.header("Range"), 2 * kChunkBytes);
    const uint64_t start = range ? range->offset : 0;
    uint64_t at = start;
    uint64_t end = range ? start + range->length : UINT64_MAX;
    // Up to the end of a chunk. A part that falls short of that is the last.
    const auto next_part = [&] {
      const uint64_t length = std::min(end - at, kChunkBytes - at % kChunkBytes);
      auto part = cache_ ? slice_of(cache_->get(key, at / kChunkBytes, asked, afresh),
                                    at % kChunkBytes, length)
                         : local_.open(key, {at, length});
      if (!part && at != start)
        throw NotFound(concat(quote(key), " was deleted while it was being served"));
      if (!part) return part;
      at += part->size();
      if (part->size() < length) end = at;
      metrics_.sent_bytes += part->size();
      return part;
    };

    std::vector<std::shared_ptr<const Blob>> parts = {next_part()};
    const std::string headers =
        concat("Content-Type: application/octet-stream\r\nAccept-Ranges: bytes\r\n",
               key_names::number_of(key) ? "" : "Cache-Control: no-cache\r\n");
    if (!parts.front()) {
      exchange.reply_text(404, "not found\n");
    } else if (range && at == start) {
      exchange.reply(416, {});
    } else if (range) {
      while (at != end) parts.push_back(next_part());
      exchange.reply_parts(206, parts,
                           concat(headers, "Content-Range: bytes ", start, "-", at - 1, "/*\r\n"));
    } else if (at == end) {
      exchange.reply_parts(200, parts, headers);
    } else {
      exchange.reply_chunked([&] { return parts.front() ? std::move(parts.front()) : next_part(); },
                             headers);
    }
  }

  ServerOptions options_;
  MonitoredStore store_;
  Metrics metrics_;
  TroubleLog failures_;
  LocalReader local_;
  std::unique_ptr<ChunkCache> cache_;
  HeadWatcher watcher_;
  FleetDesk fleet_;
  Admission admission_;
  std::atomic<bool> stopping_ = false;
  Listener listener_;
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): it was released so.
Server::Server(std::shared_ptr<Store> store, const ServerOptions& options) {
  if (options.connections == 0) throw InvalidArgument("a server needs at least one connection");
  if (options.is_public && !options.token.empty())
    throw InvalidArgument("a public server (--public) demands no token; give one or the other");
  if (options.token.empty() && !options.is_public && !is_loopback(options.host)) {
    throw InvalidArgument(
        concat("with no token, anyone who reaches ", quote(options.host),
               " could read the weights; give a token (--token-file), or set public (--public)"));
  }
  ServerOptions settled = options;
  // Reports are written to the store with the server's own rights.
  if (options.is_public) settled.reports = false;
  impl_ = std::make_unique<Impl>(store, settled);
}

Server::~Server() = default;

void Server::wait() {
  while (true) pause_for(Seconds(60));
}

std::string Server::url() const { return impl_->url(); }

}  // namespace weightpulse
