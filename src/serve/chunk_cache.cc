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
constexpr size_t kMaxSpareFlights = 64;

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

ChunkCache::ChunkCache(Store& upstream, std::function<bool()> is_away, const ServerOptions& options,
                       Metrics& metrics)
    : upstream_(upstream),
      is_away_(std::move(is_away)),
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

void ChunkCache::fly(const Name& name, bool past_caches, Flight& flight) {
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
  if (!failure && (!is_in_memory || may_change(name.first))) insert({name, chunk, flight.started});
  flight.chunk = std::move(chunk);
  flight.failure = std::move(failure);
  flight.has_landed = true;
  flight.landed.notify_all();
  flights_.erase(name);
}

std::shared_ptr<ChunkCache::Flight> ChunkCache::start_flight(const Name& name, bool past_caches) {
  if (const auto found = flights_.find(name); found != flights_.end()) return found->second;
  tasks_.remove_if([](Task& task) { return task.wait(Seconds(0)); });
  auto flight = std::make_shared<Flight>();
  flight->started = now();
  tasks_.emplace_back([=, this] { fly(name, past_caches, *flight); });
  return flights_[name] = flight;
}

/// Fetches the record of an object's version, and the catalog, ahead of any request. Workers that
/// keep up need neither, but a worker that joins during an upstream outage needs both.
void ChunkCache::prefetch_for(const std::string& key) {
  if (!key.starts_with(key_names::kObjects) || flights_.size() > kMaxSpareFlights) return;
  const Name record = {key_names::numbered(key_names::kVersions, *key_names::number_of(key)), 0};
  if (const Entry* entry = find(record);
      entry == nullptr || !entry->chunk || is_in_doubt(record.first, entry->fetched))
    start_flight(record, entry != nullptr);
  const Name catalog = {key_names::kCatalogHead, 0};
  if (const Entry* entry = find(catalog); entry == nullptr || !is_recent(entry->fetched, now()))
    start_flight(catalog, true);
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
  std::shared_ptr<Flight> flight;
  while (true) {
    bool is_cut_off = is_away_();
    std::unique_lock lock(mutex_);
    const Entry* entry = find(name);
    if (flight && flight->has_landed) {
      if (!flight->failure && is_good(flight->chunk, flight->started)) return flight->chunk;
      if (flight->failure && (entry == nullptr || !entry->chunk))
        std::rethrow_exception(flight->failure);
      is_cut_off = is_cut_off || flight->failure;
    }
    if (entry != nullptr && is_good(entry->chunk, entry->fetched)) {
      ++metrics_.cache_hits;
      return entry->chunk;
    }
    if (!is_cut_off || flights_.size() < kMaxSpareFlights) {
      const bool is_first = entry == nullptr && chunk == 0 && !flights_.contains(name);
      flight = start_flight(name, afresh || may_change(key) || (entry != nullptr && entry->chunk));
      if (is_first) prefetch_for(key);
    }
    if (is_cut_off) {
      const bool has_copy = entry != nullptr && (entry->chunk || may_change(key));
      if (has_copy && !(needs_new_copy && is_in_doubt(key, entry->fetched))) return entry->chunk;
      throw Unavailable(upstream_.name() + " is unavailable");
    }
    wait_until(
        flight->landed, lock, [&] { return flight->has_landed; },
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
