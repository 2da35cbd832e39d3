#pragma once

#include <weightpulse/patch.h>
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

  /// Waits up to `timeout` for a newer version and prepares it, while the weights stay in use.
  /// Empty if there is none. It waits for a download that is making progress, but not for a store
  /// that is unavailable: then it is empty too, and the download goes on for the next call.
  std::optional<StreamUpdate> fetch(Seconds timeout = Seconds(0));

  /// Prepares `version`, and checks the real bytes even if they should hold it already. Throws
  /// NotFound if the stream is still empty after `timeout`, and StoreError if the store is
  /// unavailable for that long. With a `timeout` of 0, the store's own timeout applies.
  StreamUpdate fetch_current(Seconds timeout = Seconds(0), const VersionSelector& version = {});

  /// `fetch_current`, then `commit`.
  Synced sync(Seconds timeout = Seconds(0), const VersionSelector& version = {});

  /// What the weights were last proved to be. Empty at first, and once they are found altered.
  std::optional<Version> version() const;

 private:
  class Impl;
  friend StreamUpdate;
  friend struct Internal;
  explicit Subscriber(std::shared_ptr<Impl> impl);
  std::shared_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
