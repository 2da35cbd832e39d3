#include <weightpulse/error.h>
#include <weightpulse/server.h>

#include "base/clock.h"
#include "base/crypto.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "serve/admission.h"
#include "serve/chunk_cache.h"
#include "serve/fleet_handler.h"
#include "serve/listener.h"
#include "serve/local_reader.h"
#include "store/stores.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr uint64_t kMaxWaitSeconds = 60;
// Beyond its limit, a server accepts this many connections, to answer /health or to say that it is
// full. Clients past the limit would otherwise get no answer.
constexpr unsigned kSpareConnections = 16;

}  // namespace

/// How far the reading of an object for one request has come.
struct ObjectCursor {
  std::string key;
  ChunkCache::Moment asked;
  bool afresh;  ///< A subscriber that got bad bytes asks again with no-cache.
  uint64_t at;
  uint64_t end;
};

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
        listener_({options.host, options.port,
                   std::max(options.connections, options.connections + kSpareConnections),
                   options.tls_certificate, options.tls_key,
                   [this](const ServerRequest& request) { return handle(request); }}) {}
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
    const auto is_unavailable = [this] {
      return store_.time_unavailable() >= MonitoredStore::kBriefOutage;
    };
    return std::make_unique<ChunkCache>(store_, is_unavailable, options_, metrics_);
  }

  /// Runs `work`, which reads the store. Stopping the server interrupts the work. Any failure but
  /// Unavailable is logged and counted.
  template <typename Work>
  auto with_store(const Work& work) {
    try {
      const InterruptScope scope([this] {
        if (stopping_) throw Cancelled("the server is stopping");
      });
      return work();
    } catch (const Unavailable&) {
      throw;
    } catch (const std::exception& error) {
      ++metrics_.upstream_errors;
      if (!stopping_) failures_.report(error.what(), error.what());
      throw;
    }
  }

  ServerReply handle(const ServerRequest& request) {
    ++metrics_.requests;
    const std::string key(request.path.substr(request.path.empty() ? 0 : 1));
    const bool is_report = request.method == "PUT" && is_report_key(key);
    // /health, /metrics and reports do not count against the limit on connections: a full server is
    // still healthy, and a report must not keep a worker out.
    std::shared_ptr<void>& place = request.connection_state;
    if (!place && key != "health" && key != "metrics" && !is_report) {
      place = admission_.admit();
      if (!place) {
        ++metrics_.refused;
        return ServerReply::refusal(
            503, concat("this server is at its limit of ", options_.connections, " connections\n"),
            {{"Retry-After", "1"}});
      }
    }
    ServerReply reply;
    try {
      reply = with_store([&] { return route(request, key, is_report); });
    } catch (const Unavailable&) {
      reply = ServerReply::of_text(404, "not in the cache, and the store is not answering\n",
                                   {{kUnavailableHeader, "1"}});
    } catch (const std::exception&) {
      // The cause may name paths and buckets, which are not the client's business.
      reply = ServerReply::refusal(502, "the store behind this server failed\n");
    }
    // A worker keeps one connection, for its long poll of the head. On a crowded server its other
    // connections are closed, so that they do not sit idle while other clients wait.
    reply.closes_connection |= !place || (key != key_names::kHead && admission_.is_crowded());
    return reply;
  }

  ServerReply route(const ServerRequest& request, const std::string& key, bool is_report) {
    if (request.method != "GET" && request.method != "HEAD" && !is_report)
      return ServerReply::refusal(405, "this server is read-only\n", {{"Allow", "GET, HEAD"}});
    if (key == "health") {
      if (watcher_.is_store_up()) return ServerReply::of_text(200, "ok\n");
      return ServerReply::of_text(
          503, cache_ ? "the upstream store is not answering; serving from the cache\n"
                      : "the store is not answering\n");
    }
    if (!has_token(request, key.empty())) {
      ++metrics_.refused;
      return ServerReply::refusal(
          401, "this server needs a bearer token\n",
          {{"WWW-Authenticate", key.empty() ? "Basic realm=\"weightpulse\"" : "Bearer"}});
    }
    if (is_report) return fleet_.take_reports(request);
    if (key.empty()) return fleet_.serve_page();
    if (key == "metrics")
      return ServerReply::of_text(200, metrics_.render(watcher_.is_store_up()) + fleet_.metrics());
    if (key == kAllReportsKey) return fleet_.serve_reports();
    if (key == key_names::kHead) return serve_head(request);
    if (key.starts_with(kListPrefix)) return serve_list(key.substr(kListPrefix.size()));
    if (key == key_names::kCatalogHead || key == key_names::kTagList || key_names::is_tag(key) ||
        key_names::number_of(key))
      return serve_object(request, key);
    return ServerReply::of_text(404, "not found\n");
  }

  ServerReply serve_list(const std::string& folder) {
    constexpr std::array kFolders = {key_names::kObjects, key_names::kVersions,
                                     key_names::kCatalogs, key_names::kMoves, key_names::kTags};
    if (std::ranges::count(kFolders, folder) == 0) return ServerReply::of_text(404, "not found\n");
    std::string listing;
    try {
      for (const std::string& key : store_.list(folder)) {
        if (key_names::number_of(key) || key_names::is_tag(key)) listing += key + "\n";
      }
    } catch (const InvalidArgument&) {
      return ServerReply::of_text(404, "the store behind this server lists no keys\n");
    }
    return ServerReply::of_text(200, listing, {{"Cache-Control", "no-cache"}});
  }

  bool has_token(const ServerRequest& request, bool is_page) const {
    return options_.token.empty() ||
           same_secret(request.header("Authorization"), "Bearer " + options_.token) ||
           (is_page && same_secret(request.password, options_.token));
  }

  ServerReply serve_head(const ServerRequest& request) {
    const std::string_view prefer = request.header("Prefer");
    const uint64_t wait =
        std::min(kMaxWaitSeconds,
                 prefer.starts_with("wait=") ? parse_number(prefer.substr(5)).value_or(0) : 0);
    const std::string known(request.header("If-None-Match"));
    ++metrics_.waiting;
    const ScopeExit leave([this] { --metrics_.waiting; });
    const HeadWatcher::Head head = watcher_.wait(known, Seconds(wait));
    ServerReply::Fields headers = {{"Preference-Applied", concat("wait=", wait)}};
    if (!head.bytes) return ServerReply::of_text(404, "nothing has been published\n", headers);
    headers.insert({{"Cache-Control", "no-cache"}, {"ETag", head.tag}});
    if (head.tag == known) return {304, headers};
    metrics_.sent_bytes += head.bytes->size();
    return ServerReply::of_bytes(200, *head.bytes, headers);
  }

  /// Reads up to the end of a chunk. A part that falls short of that end is the object's last.
  /// Null if the object does not exist.
  ServerReply::Part read_part(ObjectCursor& cursor) {
    auto& [key, asked, afresh, at, end] = cursor;
    const uint64_t length = std::min(end - at, kChunkBytes - at % kChunkBytes);
    ServerReply::Part part = cache_ ? slice_of(cache_->get(key, at / kChunkBytes, asked, afresh),
                                               at % kChunkBytes, length)
                                    : local_.open(key, {at, length});
    if (!part) return part;
    at += part->size();
    if (part->size() < length) end = at;
    metrics_.sent_bytes += part->size();
    return part;
  }

  ServerReply::Part read_later_part(ObjectCursor& cursor) {
    if (ServerReply::Part part = read_part(cursor)) return part;
    throw NotFound(concat(quote(cursor.key), " was deleted while it was being served"));
  }

  ServerReply serve_object(const ServerRequest& request, const std::string& key) {
    const std::optional<ReadOptions> range = parse_range(request.header("Range"), 2 * kChunkBytes);
    const uint64_t start = range ? range->offset : 0;
    ObjectCursor cursor = {key, cache_ ? cache_->now() : ChunkCache::Moment(),
                           request.header("Cache-Control") == "no-cache", start,
                           range ? start + range->length : UINT64_MAX};
    ServerReply reply = {200,
                         {{"Content-Type", "application/octet-stream"}, {"Accept-Ranges", "bytes"}},
                         {read_part(cursor)}};
    if (!reply.body.front()) return ServerReply::of_text(404, "not found\n");
    if (range && cursor.at == start) return {416};
    if (!key_names::number_of(key)) reply.headers["Cache-Control"] = "no-cache";
    if (range) {
      while (cursor.at != cursor.end) reply.body.push_back(read_later_part(cursor));
      reply.status = 206;
      reply.headers["Content-Range"] = concat("bytes ", start, "-", cursor.at - 1, "/*");
    } else if (cursor.at != cursor.end) {
      reply.next_part = [this, cursor]() mutable {
        return with_store([&] { return read_later_part(cursor); });
      };
    }
    return reply;
  }

  ServerOptions options_;
  MonitoredStore store_;
  Metrics metrics_;
  OutageLog failures_;
  LocalReader local_;
  std::unique_ptr<ChunkCache> cache_;
  HeadWatcher watcher_;
  FleetHandler fleet_;
  Admission admission_;
  std::atomic<bool> stopping_ = false;
  Listener listener_;
};

Server::Server(const std::shared_ptr<Store>& store, const ServerOptions& options) {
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
