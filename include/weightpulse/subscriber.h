#pragma once

#include <weightpulse/mirror.h>
#include <weightpulse/stream.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// How a worker reached a version.
struct Synced {
  Version version;
  uint64_t bytes = 0;  ///< Of the patches and any anchor that were downloaded.
  uint64_t patches = 0;
  bool from_anchor = false;
  bool repaired = false;  ///< The weights were not what the last sync had left.
  Seconds download{0};
  Seconds prepare{0};  ///< Decoding and proving, and any download beside that.
  Seconds pause{0};    ///< Of the commit, once it is made.

  static constexpr auto released_fields() {
    return std::tuple(&Synced::version, &Synced::bytes, &Synced::patches, &Synced::from_anchor,
                      &Synced::repaired);
  }
};

struct SubscriberOptions {
  /// Throws TrustError when the newest version is older than this, or dated further ahead.
  std::optional<Seconds> max_age = {};
  StreamOptions stream = {};
  /// A folder in which an unfinished download outlives the process. A synced folder or a host copy
  /// is its own by default. Without one, it outlives only a failed call.
  std::filesystem::path downloads = {};
  /// With a name, the worker reports the version that it holds, for `status` and `wait_for`. One
  /// that cannot report warns, and syncs all the same. Of several ranks, the first reports.
  std::string name = {};
};

/// A version that is downloaded and verified, but not yet written.
class [[nodiscard]] StreamUpdate {
 public:
  /// As Update::commit. Throws Conflict, writing nothing, if another update has been committed
  /// since this one was fetched. If it fails midway, the subscriber holds no version until it
  /// syncs. It does not wait for another thread's `fetch`, which carries on from the new version.
  void commit() const;

  const Synced& info() const;
  std::vector<std::string> changed_tensors() const;
  /// As Update::changes, for one of those. On a GPU, it throws Conflict after a commit and a fetch.
  TensorChanges changes(std::string_view name) const;

 private:
  friend class Subscriber;
  struct State;
  std::shared_ptr<State> state_;
};

/// The worker's end of a stream. It patches the caller's tensors in place and holds no copy.
/// Start-up, catch-up and repair all take the cheapest route from the bytes that it really holds.
/// A call that fails leaves the weights as they were. Threads may share it.
class Subscriber {
 public:
  /// `weights` must outlive it, and be laid out as in the checkpoint.
  /// Throws SchemaMismatch at once if the stream has other tensors.
  Subscriber(std::shared_ptr<Store> store, MutableWeights weights, SubscriberOptions options = {});
  /// For weights that it cannot address. `fetch` goes by their host copy, and `fetch_current` reads
  /// them back first. Any `weights` that are known to be among them are checked at once.
  static Subscriber mirrored(std::shared_ptr<Store> store, std::shared_ptr<Mirror> mirror,
                             SubscriberOptions options = {}, MutableWeights weights = {});

  /// Waits up to `timeout` for a newer version and prepares it, while the weights stay in use.
  /// Empty if there is none. It waits for a download that is making progress, but not for a store
  /// that is away: then it is empty too, and the download goes on for the next call.
  std::optional<StreamUpdate> fetch(Seconds timeout = Seconds(0));

  /// Prepares the newest version, or the newest one labelled `step`. It checks the real bytes even
  /// if nothing is new. Throws NotFound if the stream is still empty after `timeout`, and
  /// StoreError if the store is away for that long; a `timeout` of 0 leaves that to the store's
  /// own.
  StreamUpdate fetch_current(Seconds timeout = Seconds(0), std::optional<int64_t> step = {});

  /// The same for one version by its number.
  StreamUpdate fetch_version(uint64_t sequence, Seconds timeout = Seconds(0));
  /// The same for a tagged version.
  StreamUpdate fetch_tag(const std::string& tag, Seconds timeout = Seconds(0));
  /// Ends any download that `fetch` has left running, as the destructor does. Reports end too,
  /// until the next fetch.
  void stop_download();

  /// `fetch_current`, then `commit`.
  Synced sync(Seconds timeout = Seconds(0), std::optional<int64_t> step = {});

  /// What the weights were last proved to be. Empty at first, and once they are found altered.
  std::optional<Version> version() const;

 private:
  class Impl;
  friend StreamUpdate;
  explicit Subscriber(std::shared_ptr<Impl> impl);
  std::shared_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
