#pragma once

#include <weightpulse/subscriber.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// What was proved of an update before it was handed over. An engine's own tensors are not,
/// unless it passes them to `check`: once fused or sharded, they have no digest.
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
  /// A folder of weights that the ranks of one host keep current and share, best in /dev/shm.
  /// It is patched in place. A stream with the relative codec needs one.
  std::filesystem::path host_copy = {};
  /// Picks this rank's tensors; by default all. With no host copy, only they are downloaded.
  std::function<bool(const std::string&)> wants = {};
  SubscriberOptions subscriber = {};
};

/// A version that is downloaded and checked, for the engine's own loader to write.
class [[nodiscard]] EngineUpdate {
 public:
  const Synced& info() const;
  Verified verified() const;
  /// Whether it holds every wanted tensor whole, as the first update does.
  bool is_complete() const;
  /// The wanted tensors that change, in natural order, which keeps each layer together.
  const std::vector<TensorInfo>& tensors() const;
  /// Positions and values where those are known, and otherwise all of the tensor.
  TensorChanges changes(std::string_view name) const;
  /// All of the tensor. Throws InvalidArgument if that would need a host copy and there is none.
  /// Once this is committed, the copy may move on, and then it throws CorruptData.
  TensorChanges whole(std::string_view name) const;

  /// Throws BaseMismatch unless a tensor that was read back from the engine is this version's.
  /// Called within `write`, it keeps a change that landed in the wrong place from being reported.
  void check(const Tensor& written) const;

  /// Calls `write`, which puts the tensors into the engine. If that throws, the subscriber holds no
  /// version, and its next update is complete. Throws Conflict first if this one is stale.
  void commit(const std::function<void()>& write) const;

 private:
  friend class EngineSubscriber;
  struct State;
  std::shared_ptr<State> state_;
};

/// The worker's end of a stream, for an engine that fuses, shards or quantises its weights. Updates
/// are in checkpoint coordinates. Threads may share it.
class EngineSubscriber {
 public:
  explicit EngineSubscriber(std::shared_ptr<Store> store, EngineOptions options = {});

  /// Waits up to `timeout` for a version other than the one that is held, and is empty if there is
  /// none. Ranks that serve together should name one `version`; NotFound is thrown if that does not
  /// come. `complete` asks for every tensor whole, even if nothing is new, which takes an anchor or
  /// a host copy. With either argument, an unavailable store is an error, as in Subscriber::sync.
  std::optional<EngineUpdate> fetch(Seconds timeout = Seconds(0),
                                    const VersionSelector& version = {}, bool complete = false);
  /// What was last committed.
  std::optional<Version> version() const;

 private:
  class Impl;
  friend EngineUpdate;
  friend struct Internal;
  std::shared_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
