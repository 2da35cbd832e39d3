#include "serve/chunk_cache.h"

#include <weightpulse/error.h>

#include <fstream>

#include "base/crypto.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

// Bounds the memory of the index, however small the objects are.
constexpr size_t kMaxSmallEntries = 4096;

}  // namespace

ChunkCache::ChunkCache(Store& upstream, const fs::path& parent, uint64_t capacity, Metrics& metrics)
    : upstream_(upstream),
      folder_(fs::absolute(parent.empty() ? temporary_folder() : parent) /
              ("weightpulse-relay-" + to_hex(random_bytes(8)))),
      capacity_(capacity),
      metrics_(metrics) {
  create_folders(folder_);
  fs::permissions(folder_, fs::perms::owner_all);
}

ChunkCache::~ChunkCache() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void ChunkCache::evict(std::list<Entry>::iterator entry) {
  std::error_code ignored;
  fs::remove(entry->path, ignored);
  metrics_.cache_bytes -= entry->size;
  by_name_.erase(entry->name);
  by_use_.erase(entry);
}

void ChunkCache::keep(const Name& name, ByteView chunk, Clock::time_point fetched) {
  const fs::path path = folder_ / concat(next_file_++);
  std::ofstream file(path, std::ios::binary);
  file << as_text(chunk);
  file.close();
  const std::scoped_lock lock(mutex_);
  by_name_[name] = by_use_.insert(by_use_.end(), {name, path, chunk.size(), fetched});
  metrics_.cache_bytes += chunk.size();
  // On a full disk the relay still passes the chunk on, and makes room for the next.
  if (!file) evict(std::prev(by_use_.end()));
  if (!file && !by_use_.empty()) evict(by_use_.begin());
  while (metrics_.cache_bytes > capacity_ ||
         by_use_.size() > kMaxSmallEntries + capacity_ / kChunkBytes) {
    evict(by_use_.begin());
  }
}

std::optional<Bytes> ChunkCache::get_in_chunk(const Name& name, const ReadOptions& range,
                                              Clock::time_point not_before) {
  std::unique_lock lock(mutex_);
  wait_until(fetched_, lock, [&] { return !fetching_.contains(name); });
  if (const auto found = by_name_.find(name); found != by_name_.end()) {
    const auto entry = found->second;
    // Opened under the lock, it stays readable if it is evicted.
    if (const auto file =
            entry->fetched >= not_before ? File::open_if_exists(entry->path) : std::nullopt) {
      by_use_.splice(by_use_.end(), by_use_, entry);
      lock.unlock();
      ++metrics_.cache_hits;
      return read_range(*file, range);
    }
    evict(entry);
  }
  fetching_.insert(name);
  lock.unlock();
  const auto finish = [this](const Name* fetched) {
    const std::scoped_lock again(mutex_);
    fetching_.erase(*fetched);
    fetched_.notify_all();
  };
  const std::unique_ptr<const Name, decltype(finish)> claim(&name, finish);

  const auto started = Clock::now();
  const std::optional<Bytes> chunk = upstream_.get(
      name.first, {name.second * kChunkBytes, kChunkBytes, not_before == Clock::time_point::min()});
  if (!chunk) return std::nullopt;
  if (key_names::number_of(name.first)) {
    ++metrics_.upstream_reads;
    metrics_.upstream_bytes += chunk->size();
  }
  keep(name, *chunk, started);
  return read_range(BlobView(*chunk), range);
}

std::optional<Bytes> ChunkCache::get(const std::string& key, uint64_t offset, uint64_t length,
                                     Clock::time_point not_before) {
  Bytes bytes;
  while (bytes.size() < length) {
    const uint64_t at = offset + bytes.size();
    const ReadOptions range = {at % kChunkBytes,
                               std::min(length - bytes.size(), kChunkBytes - at % kChunkBytes)};
    std::optional<Bytes> part = get_in_chunk({key, at / kChunkBytes}, range, not_before);
    if (!part) return std::nullopt;
    const bool at_end = part->size() < range.length;
    if (bytes.empty()) {
      bytes = std::move(*part);
    } else {
      bytes.insert(bytes.end(), part->begin(), part->end());
    }
    if (at_end) break;
  }
  return bytes;
}

}  // namespace weightpulse
