#include "serve/chunk_cache.h"

#include <cmath>

#include "base/crypto.h"
#include "base/spool.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

// Bounds the memory of the index, however small the objects are.
constexpr size_t kMaxSmallEntries = 4096;
// Bounds the upstream reads that no client waits for: prefetches, and reads that start while the
// upstream is unavailable. Each read takes a thread.
constexpr size_t kMaxSpareReads = 64;

bool may_change(const std::string& key) { return !key_names::number_of(key); }

/// A cached catalog, list of tags or "not found" answers other requests for one second.
bool is_recent(ChunkCache::Moment fetched, ChunkCache::Moment asked) {
  return fetched.order > asked.order || std::abs(asked.time - fetched.time) < 1;
}

/// Whether `head` names `before` as its previous head. A relay cannot decrypt, so this is false for
/// every encrypted head.
bool follows_from(ByteView head, ByteView before) {
  return as_text(head).find(concat(R"("previous":")", to_hex(sha256(before)))) != std::string::npos;
}

std::string file_name_for(const Store& upstream, const ServerOptions& options) {
  if (!options.keep_cache) return "";
  if (options.cache_folder.empty())
    throw InvalidArgument("keep_cache (--keep-cache) needs a cache_folder (--cache-folder)");
  return concat("weightpulse-", to_hex(sha256(as_bytes(upstream.name()))).substr(0, 16), ".cache");
}

}  // namespace

ChunkCache::ChunkCache(Store& upstream, std::function<bool()> is_unavailable,
                       const ServerOptions& options, Metrics& metrics)
    : upstream_(upstream),
      is_unavailable_(std::move(is_unavailable)),
      capacity_(options.cache_bytes),
      metrics_(metrics),
      file_(local_path(options.cache_folder), file_name_for(upstream, options)) {
  for (auto& [name, chunk] : file_.recover()) insert({name, std::move(chunk), Moment()});
}

ChunkCache::~ChunkCache() {
  for (Task& task : tasks_) task.cancel();
  tasks_.clear();
  file_.freeze();
}

const ChunkCache::Entry* ChunkCache::find(const Name& name) {
  if (const auto found = changing_.find(name); found != changing_.end()) return &found->second;
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return nullptr;
  by_use_.splice(by_use_.end(), by_use_, found->second);
  return &*found->second;
}

bool ChunkCache::is_in_doubt(const std::string& key, Moment fetched) const {
  return !key.starts_with(key_names::kObjects) && fetched.order < history_began_.order;
}

void ChunkCache::evict(const Name& name) {
  const auto found = by_name_.extract(name);
  if (!found) return;
  if (const Chunk& chunk = found.mapped()->chunk) metrics_.cache_bytes -= chunk->size();
  by_use_.erase(found.mapped());
}

void ChunkCache::insert(Entry entry) {
  const Name name = entry.name;
  if (may_change(name.first)) {
    // Clients choose tag names and chunk numbers, so caching tags or later chunks here would let
    // `changing_` grow without bound.
    if (!key_names::is_tag(name.first) && name.second == 0)
      changing_.insert_or_assign(name, std::move(entry));
    return;
  }
  evict(name);
  if (entry.chunk) metrics_.cache_bytes += entry.chunk->size();
  by_name_[name] = by_use_.insert(by_use_.end(), std::move(entry));
  while (metrics_.cache_bytes > capacity_ ||
         by_use_.size() > kMaxSmallEntries + capacity_ / kChunkBytes)
    evict(by_use_.front().name);
}

/// If the disk is full, the chunk stays in memory for the clients that are waiting, and the least
/// recently used entry is evicted to make room for the next chunk.
ChunkCache::Chunk ChunkCache::store_chunk(const Name& name, Bytes bytes) {
  try {
    return file_.add(name, bytes);
  } catch (const IoError&) {
    const std::scoped_lock lock(mutex_);
    if (!by_use_.empty()) evict(by_use_.front().name);
    return std::make_shared<Spool>(std::move(bytes));
  }
}

void ChunkCache::read_upstream(const Name& name, bool past_caches, UpstreamRead& upstream_read) {
  Chunk chunk;
  std::exception_ptr failure;
  try {
    std::optional<Bytes> bytes =
        upstream_.get(name.first, {name.second * kChunkBytes, kChunkBytes, !past_caches});
    if (bytes && name.first.starts_with(key_names::kObjects)) {
      ++metrics_.upstream_reads;
      metrics_.upstream_bytes += bytes->size();
    }
    if (bytes) chunk = store_chunk(name, std::move(*bytes));
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::scoped_lock lock(mutex_);
  const bool is_in_memory = dynamic_cast<const Spool*>(chunk.get()) != nullptr;
  if (!failure && (!is_in_memory || may_change(name.first)))
    insert({name, chunk, upstream_read.started});
  upstream_read.chunk = std::move(chunk);
  upstream_read.failure = std::move(failure);
  upstream_read.has_ended = true;
  upstream_read.landed.notify_all();
  upstream_reads_.erase(name);
}

std::shared_ptr<ChunkCache::UpstreamRead> ChunkCache::start_read(const Name& name,
                                                                 bool past_caches) {
  if (const auto found = upstream_reads_.find(name); found != upstream_reads_.end())
    return found->second;
  tasks_.remove_if([](Task& task) { return task.wait(Seconds(0)); });
  auto upstream_read = std::make_shared<UpstreamRead>();
  upstream_read->started = now();
  tasks_.emplace_back([=, this] { read_upstream(name, past_caches, *upstream_read); });
  return upstream_reads_[name] = upstream_read;
}

/// Fetches the record of an object's version, and the catalog, ahead of any request. Workers that
/// keep up need neither, but a worker that joins during an upstream outage needs both.
void ChunkCache::prefetch_for(const std::string& key) {
  if (!key.starts_with(key_names::kObjects) || upstream_reads_.size() > kMaxSpareReads) return;
  const Name record = {key_names::numbered(key_names::kVersions, *key_names::number_of(key)), 0};
  if (const Entry* entry = find(record);
      entry == nullptr || !entry->chunk || is_in_doubt(record.first, entry->fetched))
    start_read(record, entry != nullptr);
  const Name catalog = {key_names::kCatalogHead, 0};
  if (const Entry* entry = find(catalog); entry == nullptr || !is_recent(entry->fetched, now()))
    start_read(catalog, true);
}

ChunkCache::Chunk ChunkCache::get(const std::string& key, uint64_t chunk, Moment asked,
                                  bool afresh) {
  const Name name = {key, chunk};
  // `afresh` is ignored for the catalog: every request for the catalog sets it, so each of many
  // workers would otherwise cause an upstream read.
  const bool needs_new_copy = may_change(key) ? key_names::is_tag(key) : afresh;
  const auto is_good = [&](const Chunk& copy, Moment fetched) {
    if (fetched.order > asked.order) return true;
    if (needs_new_copy || is_in_doubt(key, fetched)) return false;
    return (copy && !may_change(key)) || is_recent(fetched, asked);
  };
  std::shared_ptr<UpstreamRead> upstream_read;
  while (true) {
    bool is_cut_off = is_unavailable_();
    std::unique_lock lock(mutex_);
    const Entry* entry = find(name);
    if (upstream_read && upstream_read->has_ended) {
      if (!upstream_read->failure && is_good(upstream_read->chunk, upstream_read->started))
        return upstream_read->chunk;
      if (upstream_read->failure && (entry == nullptr || !entry->chunk))
        std::rethrow_exception(upstream_read->failure);
      is_cut_off = is_cut_off || upstream_read->failure;
    }
    if (entry != nullptr && is_good(entry->chunk, entry->fetched)) {
      ++metrics_.cache_hits;
      return entry->chunk;
    }
    if (!is_cut_off || upstream_reads_.size() < kMaxSpareReads) {
      const bool is_first = entry == nullptr && chunk == 0 && !upstream_reads_.contains(name);
      upstream_read =
          start_read(name, afresh || may_change(key) || (entry != nullptr && entry->chunk));
      if (is_first) prefetch_for(key);
    }
    if (is_cut_off) {
      const bool has_copy = entry != nullptr && (entry->chunk || may_change(key));
      if (has_copy && !(needs_new_copy && is_in_doubt(key, entry->fetched))) return entry->chunk;
      throw Unavailable(upstream_.name() + " is unavailable");
    }
    wait_until(
        upstream_read->landed, lock, [&] { return upstream_read->has_ended; },
        deadline_after(2 * kInterruptPeriod));
  }
}

void ChunkCache::keep_head(const std::optional<Bytes>& head) {
  const std::optional<Bytes> before = kept_head();
  if (head == before) return;
  const Name name = {key_names::kHead, 0};
  Chunk chunk = head ? store_chunk(name, *head) : nullptr;
  const std::scoped_lock lock(mutex_);
  if (!head || !before || !follows_from(*head, *before)) history_began_ = now();
  insert({name, std::move(chunk), now()});
}

std::optional<Bytes> ChunkCache::kept_head() {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = find({key_names::kHead, 0});
  return entry != nullptr && entry->chunk ? std::optional(entry->chunk->read_all()) : std::nullopt;
}

}  // namespace weightpulse
