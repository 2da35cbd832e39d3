#pragma once

#include <weightpulse/subscriber.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// How much of an update was verified before the engine got it. The engine's own tensors have no
/// digest once fused or sharded, so they are verified only if passed to EngineUpdate::check.
enum class Verified {
  /// The patches are the stream's, and start from the version that was last committed here.
  kPatches,
  /// Also, each tensor was rebuilt whole, and matches its CRC in the digest.
  kTensors,
  /// Also, the real bytes of the host copy have the version's digest.
  kDigest,
};

/// "patches", "tensors" or "digest".
std::string_view to_string(Verified verified);

struct EngineOptions {
  /// A folder of weights that the ranks of one host keep current and share, best in /dev/shm. The
  /// folder is patched in place. A stream with the relative codec needs a host copy.
  std::filesystem::path host_copy = {};
  /// Picks this rank's tensors; by default all. With no host copy, no others are downloaded.
  std::function<bool(const std::string&)> wants = {};
  SubscriberOptions subscriber = {};
};

/// A version that is downloaded and checked, for the engine's own loader to write.
class [[nodiscard]] EngineUpdate {
 public:
  const Synced& info() const;
  Verified verified() const;
  /// Whether the update holds every wanted tensor whole, as the first update does.
  bool is_complete() const;
  /// The wanted tensors that change, in natural order, which keeps each layer together.
  const std::vector<TensorInfo>& tensors() const;
  /// Positions and new values where the update knows them, and otherwise the whole tensor.
  TensorChanges changes(std::string_view name) const;
  /// All of the tensor. Throws InvalidArgument if that would need a host copy and there is none.
  /// After the commit, the host copy may advance to a later version; this then throws CorruptData.
  TensorChanges whole(std::string_view name) const;

  /// Throws BaseMismatch unless `written`, read back from the engine, matches this version. Call it
  /// within `commit`'s `write`, so that a misplaced change stops the version from being reported.
  void check(const Tensor& written) const;

  /// Calls `write`, which puts the tensors into the engine. If `write` throws, the subscriber holds
  /// no version, and its next update is complete. A stale update throws Conflict before `write`.
  void commit(const std::function<void()>& write) const;

 private:
  friend class EngineSubscriber;
  struct State;
  std::shared_ptr<State> state_;
};

/// The worker's end of a stream, for an engine that fuses, shards or quantises its weights. Updates
/// use the checkpoint's tensor names and positions. Threads may share the subscriber.
class EngineSubscriber {
 public:
  explicit EngineSubscriber(std::shared_ptr<Store> store, EngineOptions options = {});

  /// Waits up to `timeout` for a version other than the held version, and is empty if none comes.
  /// Ranks that serve together should name the same `version`; NotFound is thrown if that version
  /// does not come. `complete` asks for every tensor whole, even if nothing is new, and needs an
  /// anchor or a host copy. With `version` or `complete`, an unavailable store is an error, as in
  /// Subscriber::sync.
  std::optional<EngineUpdate> fetch(Seconds timeout = Seconds(0),
                                    const VersionSelector& version = {}, bool complete = false);
  /// The version that was last committed.
  std::optional<Version> version() const;

 private:
  class Impl;
  friend EngineUpdate;
  friend struct Internal;
  std::shared_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
