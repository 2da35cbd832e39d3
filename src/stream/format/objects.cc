#include "stream/format/objects.h"

#include <map>
#include <mutex>

#include "base/buffer.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr unsigned kConnections = 8;
constexpr size_t kHashBytes = sizeof(Sha256);

uint64_t chunk_count(const ObjectRef& object) { return divide_up(object.size, kChunkBytes); }
size_t tag_bytes(const Bytes& salt) { return salt.empty() ? 0 : kTagBytes; }

/// The bytes of `range`, which must be as long as it says and have this hash.
Bytes get_checked(const StreamContext& context, const std::string& key, ReadOptions range,
                  std::string_view hash) {
  // A cache may hold a bad copy or a stale "not found", so the second try goes past it.
  for (range.immutable = true;; range.immutable = false) {
    std::optional<Bytes> bytes = context.store().get(key, range);
    if (bytes && bytes->size() == range.length && to_hex(sha256(*bytes)) == hash)
      return std::move(*bytes);
    if (range.immutable) continue;
    const std::string label = concat(quote(key), " of ", context.store().name());
    if (!bytes) throw NotFound(label + " is missing");
    throw CorruptData(
        concat(label, " is damaged: the bytes from ", range.offset, " fail their SHA-256"));
  }
}

/// One object's share of a download.
class Fetch {
 public:
  Fetch(const StreamContext& context, const ObjectRef& object, Spool& spool)
      : context_(context), object_(object), spool_(spool), start_(spool.size()) {
    spool.grow(plain_size());
  }

  uint64_t start() const { return start_; }
  uint64_t plain_size() const {
    return object_.size - std::min(object_.size, chunk_count(object_) * tag_bytes(object_.salt));
  }

  void fetch_hashes() {
    const std::string_view named =
        std::string_view(object_.key).substr(object_.key.size() - 2 * kHashBytes);
    hashes_ = named;
    if (chunk_count(object_) == 1) return;
    const ReadOptions range = {.length = chunk_count(object_) * kHashBytes};
    hashes_ =
        to_hex(get_checked(context_, concat(object_.key, key_names::kChunkList), range, named));
  }

  /// Returns the bytes that it fetched.
  uint64_t fetch_chunk(uint64_t chunk) {
    const uint64_t offset = chunk * kChunkBytes;
    const ReadOptions range = {.offset = offset,
                               .length = std::min(kChunkBytes, object_.size - offset)};
    Bytes bytes =
        get_checked(context_, object_.key, range,
                    std::string_view(hashes_).substr(2 * kHashBytes * chunk, 2 * kHashBytes));
    if (context_.keyring().encrypts() != !object_.salt.empty() ||
        (!object_.salt.empty() &&
         !decrypt(context_.keyring().derive("object", object_.salt), chunk, bytes))) {
      throw TrustError(
          concat(quote(object_.key), " of ", context_.store().name(), " does not decrypt"));
    }
    spool_.write(start_ + chunk * (kChunkBytes - tag_bytes(object_.salt)), bytes);
    return range.length;
  }

 private:
  const StreamContext& context_;
  const ObjectRef& object_;
  Spool& spool_;
  uint64_t start_;
  std::string hashes_;  ///< In hex.
};

class LazyObject final : public Blob {
 public:
  LazyObject(const StreamContext& context, ObjectRef object, std::shared_ptr<Spool> spool,
             std::shared_ptr<std::atomic<uint64_t>> fetched)
      : object_(std::move(object)),
        spool_(std::move(spool)),
        fetched_(std::move(fetched)),
        fetch_(context, object_, *spool_) {}

  uint64_t size() const override { return fetch_.plain_size(); }

  void read(uint64_t offset, MutableByteView out) const override {
    check_range(offset, out.size(), size());
    const uint64_t unit = kChunkBytes - tag_bytes(object_.salt);
    once(kHashList, [&] { fetch_.fetch_hashes(); });
    for (uint64_t chunk = offset / unit; chunk * unit < offset + out.size(); ++chunk)
      once(chunk, [&] { *fetched_ += fetch_.fetch_chunk(chunk); });
    spool_->read(fetch_.start() + offset, out);
  }

 private:
  static constexpr uint64_t kHashList = UINT64_MAX;
  struct Gate {
    std::timed_mutex mutex;
    bool passed = false;
  };

  void once(uint64_t number, const std::function<void()>& step) const {
    std::unique_lock finding(mutex_);
    Gate& gate = gates_[number];
    finding.unlock();
    const auto lock = acquire(gate.mutex);
    if (!gate.passed) step();
    gate.passed = true;
  }

  ObjectRef object_;
  std::shared_ptr<Spool> spool_;
  std::shared_ptr<std::atomic<uint64_t>> fetched_;
  mutable Fetch fetch_;
  mutable std::mutex mutex_;
  mutable std::map<uint64_t, Gate> gates_;
};

}  // namespace

Upload::Upload(const Keyring& keyring) {
  if (!keyring.encrypts()) return;
  salt_ = random_bytes(Keyring::kSaltBytes);
  key_ = keyring.derive("object", salt_);
}

void Upload::append(ByteView bytes) {
  const size_t capacity = kChunkBytes - tag_bytes(salt_);
  while (!bytes.empty()) {
    const ByteView part = bytes.first(std::min(bytes.size(), capacity - chunk_.size()));
    chunk_.insert(chunk_.end(), part.begin(), part.end());
    bytes = bytes.subspan(part.size());
    if (chunk_.size() == capacity) close_chunk();
  }
}

void Upload::close_chunk() {
  Bytes encrypted;
  if (!salt_.empty()) encrypt(key_, hashes_.size() / kHashBytes, chunk_, encrypted);
  const Bytes& stored = salt_.empty() ? chunk_ : encrypted;
  const Sha256 hash = sha256(stored);
  hashes_.insert(hashes_.end(), hash.begin(), hash.end());
  stored_.append(stored);
  chunk_.clear();
}

void Upload::finish() {
  if (!chunk_.empty()) close_chunk();
  chunk_ = Bytes();
}

ObjectRef Upload::ref(uint64_t number) const {
  const std::string hash = hashes_.size() == kHashBytes ? to_hex(hashes_) : to_hex(sha256(hashes_));
  return {concat(key_names::numbered(key_names::kObjects, number), "-", hash), size(), salt_};
}

ObjectRef Upload::send(Store& store, uint64_t number) const {
  ObjectRef object = ref(number);
  if (hashes_.size() != kHashBytes)
    store.put(concat(object.key, key_names::kChunkList), BlobView(hashes_));
  store.put(object.key, stored_);
  return object;
}

bool is_stored(Store& store, const ObjectRef& object) {
  return !store.get(object.key, {.offset = object.size - 1, .length = 1}).value_or(Bytes()).empty();
}

std::vector<Downloaded> download_lazily(const StreamContext& context,
                                        std::span<const ObjectRef> objects,
                                        const std::shared_ptr<std::atomic<uint64_t>>& fetched) {
  const auto spool = std::make_shared<Spool>();
  std::vector<Downloaded> results;
  for (const ObjectRef& object : objects)
    results.push_back({std::make_shared<LazyObject>(context, object, spool, fetched), nullptr});
  return results;
}

std::vector<Downloaded> download(const StreamContext& context, std::span<const ObjectRef> objects) {
  const auto spool = std::make_shared<Spool>();
  std::vector<Fetch> fetches;
  std::vector<std::pair<size_t, uint64_t>> chunks;
  uint64_t total = 0;
  for (const ObjectRef& object : objects) {
    for (uint64_t chunk = 0; chunk < chunk_count(object); ++chunk)
      chunks.emplace_back(fetches.size(), chunk);
    fetches.emplace_back(context, object, *spool);
    total += object.size;
  }

  std::vector<Downloaded> results(objects.size());
  std::mutex mutex;
  const auto unless_faulty = [&](size_t index, const auto& step) {
    std::unique_lock lock(mutex);
    if (results[index].fault) return;
    lock.unlock();
    try {
      step();
    } catch (const Error& error) {
      if (!is_bad_data(error)) throw;
      lock.lock();
      results[index].fault = std::current_exception();
    }
  };
  const unsigned threads =
      context.store().is_local() ? threads_for(context.execution(), total) : kConnections;
  Meter meter(context.execution().progress, "downloading", total);
  parallel_for(fetches.size(), threads, [&](size_t i, unsigned /*worker*/) {
    unless_faulty(i, [&] { fetches[i].fetch_hashes(); });
  });
  parallel_for(chunks.size(), threads, [&](size_t i, unsigned /*worker*/) {
    unless_faulty(chunks[i].first,
                  [&] { meter.add(fetches[chunks[i].first].fetch_chunk(chunks[i].second)); });
  });
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].fault)
      results[i].blob = std::make_shared<Slice>(spool, fetches[i].start(), fetches[i].plain_size());
  }
  return results;
}

}  // namespace weightpulse
