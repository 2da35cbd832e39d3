#include "serve/local_reader.h"

#include <weightpulse/error.h>

#include <ranges>

#include "base/text.h"
#include "serve/http_message.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

/// The first `size` bytes of a key, which are known to exist. They are read from the store on
/// demand.
class StoredBytes final : public Blob {
 public:
  StoredBytes(Store& store, std::string key, uint64_t size)
      : store_(store), key_(std::move(key)), size_(size) {}

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override {
    const Bytes bytes = store_.get(key_, {offset, out.size()}).value_or(Bytes());
    if (bytes.size() != out.size())
      throw NotFound(concat(quote(key_), " was deleted while it was being served"));
    std::ranges::copy(bytes, out.begin());
  }

 private:
  Store& store_;
  std::string key_;
  uint64_t size_;
};

}  // namespace

/// A key that can change, such as a tag, might be replaced between two pieces of a reply. So it is
/// read whole, and readers of the same bytes share one copy.
std::shared_ptr<const Blob> LocalReader::open_changing(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  std::optional<Bytes> bytes = store_.get(key, {.length = key_names::kMaxRecordBytes});
  if (!bytes) return nullptr;
  std::shared_ptr<const Blob> shared = last_changing_.lock();
  if (!shared || shared->read_all() != *bytes) shared = std::make_shared<Spool>(std::move(*bytes));
  last_changing_ = shared;
  return shared;
}

std::shared_ptr<const Blob> LocalReader::open(const std::string& key, const ReadOptions& range) {
  if (!key_names::number_of(key)) return slice_of(open_changing(key), range.offset, range.length);
  std::optional<Bytes> first = store_.get(key, {range.offset, std::min(range.length, kPieceBytes)});
  if (!first) return nullptr;
  if (first->size() < kPieceBytes) return std::make_shared<Spool>(std::move(*first));
  // A store does not tell sizes, so the object's end is found by reading single bytes. Workers ask
  // for exactly the bytes that exist, so one such read is usually enough.
  const auto exists = [&](uint64_t at) {
    return !store_.get(key, {at, 1}).value_or(Bytes()).empty();
  };
  uint64_t end = range.offset + range.length;
  if (!exists(end - 1))
    end = *std::ranges::partition_point(std::views::iota(range.offset, end), exists);
  return slice_of(std::make_shared<StoredBytes>(store_, key, end), range.offset, range.length);
}

}  // namespace weightpulse
