#include "stream/format/download_area.h"

#include <algorithm>

#include "base/buffer.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr size_t kKeyBytes = 85;
constexpr size_t kHeaderBytes = kKeyBytes + sizeof(uint64_t);

}  // namespace

bool DownloadArea::Place::is_marked(uint64_t chunk) const {
  uint8_t value = 0;
  spool->read(marks + chunk, {&value, 1});
  return value != 0;
}

void DownloadArea::Place::mark(uint64_t chunk) const { spool->write(marks + chunk, Bytes{1}); }

/// Locks the file, and adopts its entries up to the first malformed one.
void DownloadArea::open_file() {
  create_folders(folder_);
  File file = File::open_private(path());
  lock_ = PathLock::try_take(path());
  if (!lock_) return;
  entries_.clear();
  const uint64_t size = file.size();
  uint64_t end = 0;
  for (Bytes header(kHeaderBytes); size - end > kHeaderBytes;) {
    file.read(end, header);
    const std::string key(as_text(header).substr(0, kKeyBytes));
    const Entry entry = {load<uint64_t>(&header[kKeyBytes]), end + kHeaderBytes};
    const uint64_t next = entry.marks + divide_up(entry.size, kChunkBytes) + entry.size;
    if (!key_names::number_of(key) || entry.size > size || next > size) break;
    entries_[key] = entry;
    end = next;
  }
  spool_ = std::make_shared<Spool>(std::move(file), end);
}

std::map<std::string, uint64_t> DownloadArea::progress() {
  if (!spool_ && !folder_.empty() && is_present(path())) open_file();
  std::map<std::string, uint64_t> come;
  for (const auto& [key, entry] : entries_) {
    Bytes marks(divide_up(entry.size, kChunkBytes));
    spool_->read(entry.marks, marks);
    come[key] = std::min(entry.size, (marks.size() - std::ranges::count(marks, 0)) * kChunkBytes);
  }
  return come;
}

void DownloadArea::make_room(std::span<const StoredLink> route, uint64_t spare) {
  uint64_t needed = 0;
  uint64_t other = spool_ ? spool_->size() : 0;
  for (const StoredLink& link : route) {
    needed += link.bytes();
    if (entries_.contains(link.object.key)) other -= std::min(other, link.bytes());
  }
  const bool has_new_anchor =
      !route.empty() && route.front().is_anchor() && !entries_.contains(route.front().object.key);
  if (has_new_anchor || other > spare) clear();
  if (!lock_ && !folder_.empty() && needed > kChunkBytes) open_file();
}

DownloadArea::Place DownloadArea::place_of(const ObjectRef& object) {
  if (!spool_) spool_ = std::make_shared<Spool>(memory_limit_);
  const uint64_t chunks = divide_up(object.size, kChunkBytes);
  const auto found = entries_.find(object.key);
  if (found == entries_.end() || found->second.size != object.size) {
    Bytes header(object.key.begin(), object.key.end());
    header.resize(kHeaderBytes + chunks);
    store(&header[kKeyBytes], object.size);
    const uint64_t start = spool_->size();
    spool_->grow(header.size() + object.size);
    // Writing the last byte gives a file its whole length, so that no read falls short.
    spool_->write(spool_->size() - 1, Bytes(1));
    spool_->write(start, header);
    entries_[object.key] = {object.size, start + kHeaderBytes};
  }
  const uint64_t marks = entries_[object.key].marks;
  return {spool_, marks, marks + chunks};
}

void DownloadArea::clear() {
  std::error_code ignored;
  if (lock_) fs::remove(path(), ignored);
  lock_.reset();
  spool_.reset();
  entries_.clear();
}

}  // namespace weightpulse
