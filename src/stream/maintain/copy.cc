// Mirrors a stream by its keys alone, since its records may be encrypted.
#include <weightpulse/history.h>

#include <ranges>
#include <utility>

#include "base/parallel.h"
#include "base/spool.h"
#include "base/text.h"
#include "stream/format/download.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"
#include "stream/log/catalog.h"
#include "stream/log/tag_table.h"
#include "stream/read/retry.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;
using Keys = std::set<std::string>;

/// In a mirror, the hashes of the newest records that came from its source. The source may prune
/// them, and only this key then tells them from records that somebody has added.
constexpr const char* kVouchedKey = "mirrored";

/// A key of the source was deleted after it had been listed.
struct Vanished : NotFound {
  using NotFound::NotFound;
};

Keys list(const StreamContext& context, const char* folder) {
  Keys keys;
  for (const std::string& key : context.store().list(folder)) {
    const bool is_mail =
        key.find(key_names::kMailMark) != std::string::npos && key.starts_with(key_names::kObjects);
    if ((key_names::number_of(key) || key_names::is_tag(key)) && !is_mail) keys.insert(key);
  }
  return keys;
}

uint64_t number_in(const std::string& key) { return key_names::number_of(key).value_or(0); }
uint64_t highest(const Keys& keys) { return keys.empty() ? 0 : number_in(*keys.rbegin()); }

/// The keys of a stream. A key is written after all that it names, and so is listed before that.
struct Listing {
  explicit Listing(const StreamContext& context)
      : moves(list(context, key_names::kMoves)),
        catalogs(list(context, key_names::kCatalogs)),
        versions(list(context, key_names::kVersions)),
        objects(list(context, key_names::kObjects)) {}

  Keys moves, catalogs, versions, objects;
};

/// The keys that are replaced, except the head, and their bytes.
std::map<std::string, Bytes> read_replaceable(const StreamContext& context) {
  Keys keys = list(context, key_names::kTags);
  keys.insert(key_names::kCatalogHead);
  std::map<std::string, Bytes> found;
  for (const std::string& key : keys) {
    if (std::optional<Bytes> sealed = get_sealed(context, key)) found[key] = std::move(*sealed);
  }
  return found;
}

class Copier {
 public:
  Copier(const std::shared_ptr<Store>& source, const std::shared_ptr<Store>& target,
         const StreamOptions& options)
      : source_(source, {.warn = options.warn, .execution = options.execution}),
        target_(target, {.warn = options.warn}) {}

  const StreamContext& source() const { return source_; }

  Copied run() {
    constexpr int kMaxTries = 20;
    bytes_ = 0;
    for (int tries = 1;; ++tries) {
      try {
        const uint64_t sequence = try_once();
        if (damage_) std::rethrow_exception(std::exchange(damage_, nullptr));
        return {sequence, bytes_};
      } catch (const Vanished&) {
        if (tries == kMaxTries) throw;
      }
    }
  }

 private:
  uint64_t try_once() {
    const Listing had(target_);
    const std::map<std::string, Bytes> old_copies = read_replaceable(target_);
    const std::map<std::string, Bytes> copies = read_replaceable(source_);
    const Listing has(source_);
    // Objects are deleted only after the catalog or a tag has changed.
    if (read_replaceable(source_) != copies || list(source_, key_names::kMoves) != has.moves)
      throw Vanished(
          concat("the catalog or the tags of ", source_.store().name(), " keep changing"));
    if (has.versions.empty()) throw_empty(source_);
    const std::string vouched = check_is_mirror(had, has);
    if (had.versions.empty() &&
        std::ranges::any_of(std::views::keys(old_copies), key_names::is_tag))
      throw Conflict(concat(target_.store().name(),
                            " has files under \"tags\", but no stream; copy to an empty store"));
    for (const auto& [key, sealed] : copies) check_sealed(sealed, source_.label(key));

    copy_objects(had.objects, has.objects);
    if (vouched != as_text(get_sealed(target_, kVouchedKey).value_or(Bytes())))
      target_.store().put(kVouchedKey, BlobView(as_bytes(vouched)));
    copy_log(had.versions, has.versions);
    const auto replace = [&](const std::string& key) {
      if (copies.contains(key) &&
          (!old_copies.contains(key) || old_copies.at(key) != copies.at(key)))
        put(key, BlobView(copies.at(key)));
    };
    const std::optional<Bytes> old_head = get_sealed(target_, key_names::kHead);
    // A catalog may withdraw the target's old head. But where versions are missing in between, only
    // the catalog leads to the new head.
    if (!old_head || number_in(*has.versions.begin()) > highest(had.versions) + 1)
      copy_log(had.catalogs, has.catalogs);
    if (!old_head) replace(key_names::kCatalogHead);
    if (const Bytes head = get_record(target_, *has.versions.rbegin()); head != old_head)
      put(key_names::kHead, BlobView(head));
    copy_log(list(target_, key_names::kCatalogs), has.catalogs);
    copy_log(had.moves, has.moves);
    for (const auto& [key, sealed] : copies) replace(key);
    for (const auto& [key, sealed] : old_copies) {
      if (key_names::is_tag(key) && !copies.contains(key)) target_.store().remove(key);
    }
    relist_tags(target_);
    remove_pruned(had, has);
    return highest(has.versions);
  }

  static Bytes get_record(const StreamContext& context, const std::string& key) {
    std::optional<Bytes> sealed = get_sealed(context, key);
    if (!sealed) throw Vanished(context.label(key) + " is missing");
    check_sealed(*sealed, context.label(key));
    return std::move(*sealed);
  }

  /// For a target whose newest version the source has pruned. The keys of encrypted objects are
  /// random, so two streams share none.
  bool is_same_stream(const Listing& had, const Listing& has) const {
    const Bytes own = get_record(target_, *had.versions.rbegin());
    const Bytes other = get_record(source_, *has.versions.rbegin());
    try {
      return open_head(target_, own).stream == open_head(source_, other).stream;
    } catch (const TrustError&) {
      return std::ranges::any_of(had.objects,
                                 [&](const std::string& key) { return has.objects.contains(key); });
    }
  }

  /// Returns the next content of kVouchedKey.
  std::string check_is_mirror(const Listing& had, const Listing& has) const {
    const std::string old(as_text(get_sealed(target_, kVouchedKey).value_or(Bytes())));
    const auto line_for = [](const StreamContext& context, const std::string& key) {
      return to_hex(sha256(get_record(context, key))) + "\n";
    };
    std::string vouched;
    for (const auto log : {&Listing::versions, &Listing::catalogs, &Listing::moves}) {
      if (!(has.*log).empty()) vouched += line_for(source_, *(has.*log).rbegin());
      if ((had.*log).empty()) continue;
      const std::string& last = *(had.*log).rbegin();
      const std::string line = line_for(target_, last);
      vouched += line;
      if ((has.*log).contains(last)
              ? line == line_for(source_, last)
              : number_in(last) < highest(has.*log) && old.find(line) != std::string::npos &&
                    (log != &Listing::versions || is_same_stream(had, has)))
        continue;
      throw Conflict(concat(target_.label(last), " is not from ", source_.store().name(),
                            ": the target holds another stream, or was written to, or the source "
                            "was rolled back; copy to an empty store"));
    }
    return vouched;
  }

  void put(const std::string& key, const Blob& bytes) {
    target_.store().put(key, bytes);
    bytes_ += bytes.size();
  }

  /// Newest first, since readers step through the generations, and an old one may name what is
  /// gone.
  void copy_log(const Keys& had, const Keys& has) {
    for (const std::string& key : std::views::reverse(has)) {
      if (!had.contains(key)) put(key, BlobView(get_record(source_, key)));
    }
  }

  /// More than a chunk is returned unchecked.
  Bytes get_listed(const std::string& key, ReadOptions range, std::string_view hash) const {
    try {
      return get_checked(source_, key, range, [&](ByteView bytes) {
        return bytes.size() > kChunkBytes || to_hex(sha256(bytes)) == hash;
      });
    } catch (const NotFound& error) {
      throw Vanished(error.what());
    }
  }

  /// A larger object whose list of chunks is not there yet is still being stored.
  void copy_small(const std::string& key) {
    const Bytes bytes = get_listed(key, {.length = kChunkBytes + 1}, hash_in(key));
    if (bytes.size() <= kChunkBytes) put(key, BlobView(bytes));
  }

  void copy_large(const std::string& key) {
    const std::string list_key = concat(key, key_names::kChunkList);
    const Bytes hashes = get_listed(list_key, {.length = kChunkBytes}, hash_in(key));
    const size_t count = hashes.size() / sizeof(Sha256);
    const auto get_chunk = [&](size_t chunk) {
      return get_listed(key, {chunk * kChunkBytes, kChunkBytes},
                        to_hex(ByteView(hashes).subspan(chunk * sizeof(Sha256), sizeof(Sha256))));
    };
    if (count == 0) throw CorruptData(source_.label(list_key) + " lists no chunks");
    Spool whole;
    whole.grow((count - 1) * kChunkBytes);
    whole.append(get_chunk(count - 1));
    Meter meter(source_.execution().progress, "copying", (count - 1) * kChunkBytes);
    parallel_for(count - 1, connections(), [&](size_t chunk, unsigned /*worker*/) {
      whole.write(chunk * kChunkBytes, get_chunk(chunk));
      meter.add(kChunkBytes);
    });
    put(key, whole);
    put(list_key, BlobView(hashes));
  }

  unsigned connections() const {
    return source_.store().is_local() && target_.store().is_local() ? 1
                                                                    : MonitoredStore::kConnections;
  }

  /// Workers may have a route round a damaged object, so it is left out, and reported once at the
  /// end.
  void unless_damaged(const std::string& key, void (Copier::*copy_it)(const std::string&)) {
    std::unique_lock lock(mutex_);
    if (damaged_.contains(key)) return;
    lock.unlock();
    try {
      (this->*copy_it)(key);
    } catch (const CorruptData& error) {
      lock.lock();
      damaged_.insert(key);
      damage_ = std::make_exception_ptr(CorruptData(concat(error.what(), "; the rest was copied")));
    }
  }

  void copy_objects(const Keys& had, const Keys& has) {
    std::vector<std::string> small;
    for (const std::string& key : has) {
      const std::string list_key = concat(key, key_names::kChunkList);
      if (has.contains(list_key)) {
        if (!had.contains(key) || !had.contains(list_key)) unless_damaged(key, &Copier::copy_large);
      } else if (!had.contains(key) && !key.ends_with(key_names::kChunkList)) {
        small.push_back(key);
      }
    }
    parallel_for(small.size(), connections(), [&](size_t i, unsigned /*worker*/) {
      unless_damaged(small[i], &Copier::copy_small);
    });
  }

  /// Says whether a version or object that the source lacks was pruned. What the source has merely
  /// lost, as to a bucket's expiry rule, must stay in the target.
  std::function<bool(const std::string&)> pruning_test(const Listing& had,
                                                       const Listing& has) const {
    const auto is_of_tag = [](const std::string& key) {
      return number_in(key) >= key_names::kFirstTagNumber;
    };
    try {
      const Record head = read_head(target_);
      Keys needed = named_keys(newest_tags(target_, head.stream));
      for (const ObjectRef& object : head.attachments())
        std::ranges::move(object.keys(), std::inserter(needed, needed.end()));
      return [=, oldest = read_catalog(target_, head.stream).oldest()](const std::string& key) {
        return !needed.contains(key) && (is_of_tag(key) || number_in(key) < oldest);
      };
    } catch (const TrustError&) {
      // Without the secret, only a new generation shows that somebody looks after the source.
      return [is_of_tag, &had, &has](const std::string& key) {
        return is_of_tag(key) ? highest(has.moves) > highest(had.moves)
                              : highest(has.catalogs) > highest(had.catalogs) &&
                                    number_in(key) < number_in(*has.versions.begin());
      };
    }
  }

  void remove_pruned(const Listing& had, const Listing& has) const {
    std::function<bool(const std::string&)> is_pruned;
    for (const auto keys :
         {&Listing::versions, &Listing::objects, &Listing::catalogs, &Listing::moves}) {
      const bool is_generation = keys == &Listing::catalogs || keys == &Listing::moves;
      for (const std::string& key : had.*keys) {
        if ((has.*keys).contains(key)) continue;
        if (!is_pruned) is_pruned = pruning_test(had, has);
        if (is_generation || is_pruned(key)) target_.store().remove(key);
      }
    }
  }

  const StreamContext source_;
  const StreamContext target_;
  std::atomic<uint64_t> bytes_ = 0;
  std::mutex mutex_;  ///< Guards the members below while objects are copied.
  Keys damaged_;
  std::exception_ptr damage_;
};

}  // namespace

Copied copy(const std::shared_ptr<Store>& source, const std::shared_ptr<Store>& target,
            const StreamOptions& options) {
  return Copier(source, target, options).run();
}

void copy_forever(const std::shared_ptr<Store>& source, const std::shared_ptr<Store>& target,
                  const StreamOptions& options, const std::function<void(const Copied&)>& copied) {
  Copier copier(source, target, options);
  const StreamContext& context = copier.source();
  // A round lists both stores, so between versions only these keys are read, every second.
  constexpr int kMostQuietRounds = 30;
  std::tuple<std::optional<Bytes>, std::optional<Bytes>, Keys> seen;
  int quiet = kMostQuietRounds;
  repeat_forever(context, [&](Seconds wait) {
    const decltype(seen) now = {
        context.store().watch(key_names::kHead, key_names::kMaxRecordBytes, std::get<0>(seen),
                              std::min(wait, Seconds(1))),
        get_sealed(context, key_names::kCatalogHead), list(context, key_names::kMoves)};
    if (now == seen && ++quiet < kMostQuietRounds) return;
    const Copied done = copier.run();
    // A tag's copy is written a moment after the table.
    quiet = std::get<2>(now) != std::get<2>(seen) ? kMostQuietRounds : 0;
    seen = now;
    if (copied && done.bytes != 0) copied(done);
  });
}

}  // namespace weightpulse
