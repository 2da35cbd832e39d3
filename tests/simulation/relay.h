#pragma once

#include "base/spool.h"
#include "serve/chunk_cache.h"
#include "simulation/world.h"
#include "store/stores.h"

namespace weightpulse::test {

/// A relay's real cache, without HTTP. Its upstream misbehaves, and may be cut off.
class SimulatedRelay {
 public:
  SimulatedRelay(World& world, const std::filesystem::path& folder)
      : world_(world),
        upstream_([this](const std::string& key, const ReadOptions& options) {
          return ask_upstream(key, options);
        }),
        cache_(
            upstream_, [this] { return is_cut_off; },
            {.cache_folder = folder, .cache_bytes = uint64_t{4000} << world.pick(8)}, metrics_) {}

  /// One worker's way to the relay.
  std::shared_ptr<Store> view() {
    return std::make_shared<ReadOnlyStore>(
        [this](const std::string& key, const ReadOptions& options) { return get(key, options); });
  }

  bool is_cut_off = false;

 private:
  class ReadOnlyStore final : public Store {
   public:
    using Get = std::function<std::optional<Bytes>(const std::string&, const ReadOptions&)>;
    explicit ReadOnlyStore(Get get) : get_(std::move(get)) {}

    std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
      return get_(key, options);
    }
    void put(const std::string& /*key*/, const Blob& /*bytes*/) override { refuse(); }
    bool create(const std::string& /*key*/, const Blob& /*bytes*/) override { refuse(); }
    void remove(const std::string& /*key*/) override { refuse(); }
    std::vector<std::string> list(const std::string& /*folder*/) override { refuse(); }
    std::string name() const override { return "the relay"; }
    bool is_local() const override { return true; }

   private:
    [[noreturn]] static void refuse() { throw StoreError("the relay is read-only"); }

    Get get_;
  };

  std::optional<Bytes> ask_upstream(const std::string& key, const ReadOptions& options) {
    if (is_cut_off) throw StoreError("the upstream is unavailable");
    try {
      return view_of(world_, UnreliableStore::kPlain)->get(key, options);
    } catch (const Crash&) {
      throw StoreError("the connection broke");
    }
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) {
    if (key == key_names::kHead) {
      if (!is_cut_off) cache_.keep_head(world_.store->get(key, {}));
      return cache_.kept_head();
    }
    const ChunkCache::Chunk chunk = cache_.get(key, 0, cache_.now(), !options.immutable);
    return chunk ? std::optional(read_range(*chunk, options)) : std::nullopt;
  }

  World& world_;
  ReadOnlyStore upstream_;
  Metrics metrics_;
  ChunkCache cache_;
};

}  // namespace weightpulse::test
