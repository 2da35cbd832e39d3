#include "serve/chunk_cache.h"

#include "base/crypto.h"
#include "base/spool.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

// Bounds the memory of the index, however small the objects are.
constexpr size_t kMaxSmallEntries = 4096;
// Bounds the threads that wait for an upstream that is away, and those that nobody waits for.
constexpr size_t kMaxSpareFlights = 64;
/// Of the catalog, and of a "not found".
constexpr std::chrono::seconds kShortLifetime{1};

bool may_change(const std::string& key) { return !key_names::number_of(key); }

std::string file_name_for(const Store& upstream, const ServerOptions& options) {
  if (!options.keep_cache) return "";
  if (options.cache_folder.empty())
    throw InvalidArgument("keep_cache (--keep-cache) needs a cache_folder (--cache-folder)");
  return concat("weightpulse-", to_hex(sha256(as_bytes(upstream.name()))).substr(0, 16), ".cache");
}

}  // namespace

ChunkCache::ChunkCache(MonitoredStore& upstream, const ServerOptions& options, Metrics& metrics)
    : upstream_(upstream),
      capacity_(options.cache_bytes),
      metrics_(metrics),
      file_(expand_home(options.cache_folder), file_name_for(upstream, options)) {
  for (auto& [name, chunk] : file_.recover())
    insert({name, std::move(chunk), Clock::time_point::min()});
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

void ChunkCache::evict(const Name& name) {
  const auto found = by_name_.extract(name);
  if (!found) return;
  if (const Chunk& chunk = found.mapped()->chunk) metrics_.cache_bytes -= chunk->size();
  by_use_.erase(found.mapped());
}

void ChunkCache::insert(Entry entry) {
  const Name name = entry.name;
  if (may_change(name.first)) {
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

/// On a full disk the chunk is in memory, for those who are waiting, and room is made for the next.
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
  tasks_.emplace_back([=, this] { fly(name, past_caches, *flight); });
  return flights_[name] = flight;
}

/// Workers that keep up need only the head and its patch. One that comes during an outage needs the
/// record and the catalog too.
void ChunkCache::prefetch_for(const std::string& key) {
  if (!key.starts_with(key_names::kObjects) || flights_.size() > kMaxSpareFlights) return;
  const Name record = {key_names::numbered(key_names::kVersions, *key_names::number_of(key)), 0};
  if (const Entry* entry = find(record); entry == nullptr || !entry->chunk)
    start_flight(record, false);
  const Name catalog = {key_names::kCatalogHead, 0};
  if (const Entry* entry = find(catalog);
      entry == nullptr || entry->fetched < Clock::now() - kShortLifetime)
    start_flight(catalog, true);
}

ChunkCache::Chunk ChunkCache::get(const std::string& key, uint64_t chunk,
                                  Clock::time_point not_before) {
  const Name name = {key, chunk};
  const bool past_caches = not_before != Clock::time_point::min() || may_change(key);
  const Clock::time_point recent = Clock::now() - kShortLifetime;
  // A tag that was just moved must not give its old version.
  if (may_change(key)) not_before = key_names::is_tag(key) ? Clock::now() : recent;
  std::shared_ptr<Flight> flight;
  while (true) {
    bool is_cut_off = is_away();
    std::unique_lock lock(mutex_);
    const Entry* entry = find(name);
    if (flight && flight->has_landed) {
      if (!flight->failure && flight->started >= not_before) return flight->chunk;
      if (flight->failure && (entry == nullptr || !entry->chunk))
        std::rethrow_exception(flight->failure);
      is_cut_off = is_cut_off || flight->failure;
    }
    if (entry != nullptr &&
        entry->fetched >= (entry->chunk ? not_before : std::max(not_before, recent))) {
      ++metrics_.cache_hits;
      return entry->chunk;
    }
    if (!is_cut_off || flights_.size() < kMaxSpareFlights) {
      const bool is_first = entry == nullptr && chunk == 0 && !flights_.contains(name);
      flight = start_flight(name, past_caches);
      if (is_first) prefetch_for(key);
    }
    if (is_cut_off) {
      if (entry != nullptr && (entry->chunk || may_change(key))) return entry->chunk;
      throw Unavailable(upstream_.name() + " is away");
    }
    flight->landed.wait_for(lock, 2 * kInterruptPeriod, [&] { return flight->has_landed; });
    lock.unlock();
    check_interrupt();
  }
}

void ChunkCache::keep_head(const std::optional<Bytes>& head) {
  const Name name = {key_names::kHead, 0};
  Chunk chunk = head ? store_chunk(name, *head) : nullptr;
  const std::scoped_lock lock(mutex_);
  insert({name, std::move(chunk), Clock::now()});
}

std::optional<Bytes> ChunkCache::kept_head() {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = find({key_names::kHead, 0});
  return entry != nullptr && entry->chunk ? std::optional(entry->chunk->read_all()) : std::nullopt;
}

}  // namespace weightpulse
