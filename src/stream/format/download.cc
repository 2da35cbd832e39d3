#include "stream/format/download.h"

#include "base/buffer.h"
#include "base/parallel.h"
#include "base/text.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr size_t kHashDigits = 2 * sizeof(Sha256);

uint64_t chunk_count(const ObjectRef& object) { return divide_up(object.size, kChunkBytes); }

/// Gets the bytes of `range`, which must have the range's full length and the SHA-256 `hash`.
Bytes get_exactly(const StreamContext& context, const std::string& key, ReadOptions range,
                  std::string_view hash) {
  return get_checked(context, key, range, [&](ByteView bytes) {
    return bytes.size() == range.length && to_hex(sha256(bytes)) == hash;
  });
}

/// The download of one object.
class Fetch {
 public:
  Fetch(const StreamContext& context, const ObjectRef& object, DownloadArea& area)
      : context_(context), object_(object), place_(area.place_of(object)) {}

  /// How many plain bytes a whole chunk holds.
  uint64_t unit() const { return kChunkBytes - tag_bytes(object_.salt); }
  /// All the plain bytes, as far as they have been fetched.
  Slice plain() const { return {place_.spool, place_.bytes, plain_size(object_)}; }

  void fetch_hashes() {
    const std::string named(hash_in(object_.key));
    const ReadOptions list = {.length = chunk_count(object_) * sizeof(Sha256)};
    hashes_ = chunk_count(object_) == 1
                  ? named
                  : to_hex(get_exactly(context_, object_.keys().back(), list, named));
  }

  /// Returns the chunk's stored size.
  uint64_t fetch_chunk(uint64_t chunk) {
    const uint64_t offset = chunk * kChunkBytes;
    const ReadOptions range = {.offset = offset,
                               .length = std::min(kChunkBytes, object_.size - offset)};
    const std::string_view hash =
        std::string_view(hashes_).substr(kHashDigits * chunk, kHashDigits);
    if (context_.keyring().encrypts() == object_.salt.empty()) throw_undecrypted();
    if (place_.is_marked(chunk) && to_hex(sha256(as_stored(chunk))) == hash) return range.length;
    Bytes bytes = get_exactly(context_, object_.key, range, hash);
    if (!object_.salt.empty() && !decrypt(cipher_key(), chunk, bytes)) throw_undecrypted();
    place_.spool->write(place_.bytes + chunk * unit(), bytes);
    place_.mark(chunk);
    return range.length;
  }

 private:
  Sha256 cipher_key() const { return context_.keyring().derive("object", object_.salt); }
  [[noreturn]] void throw_undecrypted() const {
    throw TrustError(context_.label(object_.key) + " does not decrypt");
  }

  /// A chunk that was downloaded earlier, encrypted again if the store has it encrypted.
  Bytes as_stored(uint64_t chunk) const {
    Bytes kept = read_range(plain(), {chunk * unit(), unit()});
    if (object_.salt.empty()) return kept;
    Bytes encrypted;
    encrypt(cipher_key(), chunk, kept, encrypted);
    return encrypted;
  }

  const StreamContext& context_;
  ObjectRef object_;
  DownloadArea::Place place_;
  std::string hashes_;  ///< The SHA-256 of each chunk, in hex.
};

class LazyObject final : public Blob {
 public:
  LazyObject(Fetch fetch, std::shared_ptr<std::atomic<uint64_t>> fetched)
      : fetch_(std::move(fetch)), plain_(fetch_.plain()), fetched_(std::move(fetched)) {}

  uint64_t size() const override { return plain_.size(); }

  void read(uint64_t offset, MutableByteView out) const override {
    check_range(offset, out.size(), size());
    const uint64_t unit = fetch_.unit();
    once(kHashList, [&] { fetch_.fetch_hashes(); });
    for (uint64_t chunk = offset / unit; chunk * unit < offset + out.size(); ++chunk)
      once(chunk, [&] { *fetched_ += fetch_.fetch_chunk(chunk); });
    plain_.read(offset, out);
  }

 private:
  static constexpr uint64_t kHashList = UINT64_MAX;
  struct Gate {
    Mutex mutex;
    bool passed = false;
  };

  void once(uint64_t number, const std::function<void()>& step) const {
    std::unique_lock finding(mutex_);
    Gate& gate = gates_[number];
    finding.unlock();
    const auto lock = gate.mutex.acquire();
    if (!gate.passed) step();
    gate.passed = true;
  }

  mutable Fetch fetch_;
  Slice plain_;
  std::shared_ptr<std::atomic<uint64_t>> fetched_;
  mutable BriefMutex mutex_;
  mutable std::map<uint64_t, Gate> gates_;
};

}  // namespace

std::string_view hash_in(std::string_view key) { return key.substr(key.size() - kHashDigits); }

Bytes get_checked(const StreamContext& context, const std::string& key, ReadOptions range,
                  const std::function<bool(ByteView)>& is_right) {
  // A cache may hold a bad copy or a stale "not found", so the second try bypasses caches.
  for (range.immutable = true;; range.immutable = false) {
    std::optional<Bytes> bytes = context.store().get(key, range);
    if (bytes && is_right(*bytes)) return std::move(*bytes);
    if (range.immutable) continue;
    if (!bytes) throw NotFound(context.label(key) + " is missing");
    throw CorruptData(concat(context.label(key), " is damaged: the bytes from ", range.offset,
                             " fail their SHA-256"));
  }
}

std::vector<Downloaded> download_lazily(const StreamContext& context,
                                        std::span<const ObjectRef> objects, DownloadArea& area,
                                        const std::shared_ptr<std::atomic<uint64_t>>& fetched) {
  std::vector<Downloaded> results;
  for (const ObjectRef& object : objects)
    results.push_back(
        {std::make_shared<LazyObject>(Fetch(context, object, area), fetched), nullptr});
  return results;
}

std::vector<Downloaded> download(const StreamContext& context, std::span<const ObjectRef> objects,
                                 DownloadArea& area) {
  std::vector<Fetch> fetches;
  uint64_t total = 0;
  // The number of each object's first chunk, when the chunks of all objects are numbered in a row.
  std::vector<uint64_t> firsts = {0};
  for (const ObjectRef& object : objects) {
    fetches.emplace_back(context, object, area);
    firsts.push_back(firsts.back() + chunk_count(object));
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
  const unsigned threads = context.store().is_local() ? threads_for(context.execution(), total)
                           : total > kChunkBytes      ? context.store().connections()
                                                 : context.store().connections_for(objects.size());
  Meter meter(context.execution().progress, "downloading", total);
  parallel_for(
      fetches.size(), total > kChunkBytes ? threads : 1,
      [&](size_t i, unsigned /*worker*/) { unless_faulty(i, [&] { fetches[i].fetch_hashes(); }); });
  parallel_for(firsts.back(), threads, [&](size_t chunk, unsigned /*worker*/) {
    const size_t i = std::ranges::upper_bound(firsts, chunk) - firsts.begin() - 1;
    unless_faulty(i, [&] { meter.add(fetches[i].fetch_chunk(chunk - firsts[i])); });
  });
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].fault) results[i].blob = std::make_shared<Slice>(fetches[i].plain());
  }
  return results;
}

std::shared_ptr<const Blob> download(const StreamContext& context, const ObjectRef& object) {
  DownloadArea area;
  const Downloaded result = download(context, {&object, 1}, area).front();
  if (result.fault) std::rethrow_exception(result.fault);
  return result.blob;
}

}  // namespace weightpulse
