#pragma once

#include <weightpulse/patch.h>
#include <weightpulse/stream.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// How a worker reached a version.
struct Synced {
  Version version;
  uint64_t bytes = 0;  ///< The size of the downloaded patches and of any anchor.
  uint64_t patches = 0;
  bool from_anchor = false;
  bool repaired = false;  ///< The weights were not what the last sync had left.
  Seconds download{0};
  Seconds prepare{0};  ///< Decoding and proving, and any download that ran meanwhile.
  Seconds pause{0};    ///< How long the commit took, once it is made.
};

struct SubscriberOptions {
  /// Throws TrustError if the newest version is older than this, or dated more than this far ahead.
  std::optional<Seconds> max_age = {};
  StreamOptions stream = {};
  /// A folder in which an unfinished download survives a restart. By default, the synced folder or
  /// host copy, if any. With no folder, a download survives a failed call, but not the process.
  std::filesystem::path downloads = {};
  /// With a name, the worker reports the version that it holds, for `status` and `wait_for`. A
  /// worker that cannot report warns, and still syncs. Of several ranks, the first rank reports.
  std::string name = {};
  /// Follows this tag, backwards too, in place of the stream's newest version.
  std::string tag = {};
};

/// A version that is downloaded and verified, but not yet written.
class [[nodiscard]] StreamUpdate {
 public:
  /// As Update::commit. Throws Conflict, writing nothing, if another update has been committed
  /// since this update was fetched. If the commit fails midway, the subscriber holds no version
  /// until its next sync. A commit does not wait for another thread's `fetch`, which carries on
  /// from the new version.
  void commit() const;

  const Synced& info() const;
  std::vector<std::string> changed_tensors() const;
  /// As Update::changes, for one of `changed_tensors()`. With weights on a GPU, throws Conflict
  /// once this update has been committed and the subscriber has fetched again.
  TensorChanges changes(std::string_view name) const;

 private:
  friend class Subscriber;
  struct State;
  std::shared_ptr<State> state_;
};

/// The worker's end of a stream. It patches the caller's tensors in place and holds no copy.
/// Start-up, catch-up and repair all take the cheapest route from the bytes that the tensors really
/// hold. A call that fails leaves the weights as they were. Threads may share the subscriber.
class Subscriber {
 public:
  /// The memory of `weights` must outlive the subscriber, and be laid out as in the checkpoint.
  /// Throws SchemaMismatch at once if the stream has other tensors.
  Subscriber(std::shared_ptr<Store> store, MutableWeights weights, SubscriberOptions options = {});

  /// Waits up to `timeout` for a newer version and prepares it, while the weights stay in use.
  /// Empty if there is no newer version. Waits for a download that is making progress, but not for
  /// an unavailable store: the result is then empty, and the download goes on for the next call.
  std::optional<StreamUpdate> fetch(Seconds timeout = Seconds(0));

  /// Prepares `version`, and checks the weights' real bytes even if they should hold that version
  /// already. Throws NotFound if the stream is still empty after `timeout`, and StoreError if the
  /// store is unavailable for that long. With a `timeout` of 0, the store's own timeout applies.
  StreamUpdate fetch_current(Seconds timeout = Seconds(0), const VersionSelector& version = {});

  /// `fetch_current`, then `commit`.
  Synced sync(Seconds timeout = Seconds(0), const VersionSelector& version = {});

  /// The version that the weights were last proved to hold. Empty at first, and once the weights
  /// are found altered.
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
