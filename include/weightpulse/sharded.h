#pragma once

#include <weightpulse/publisher.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// One rank's share of a tensor: contiguous bytes of it, which may be none or all.
struct Shard {
  TensorInfo info;  ///< Of the whole tensor.
  uint64_t offset = 0;
  ByteView data;
};

/// The processes of one trainer.
struct Ranks {
  unsigned rank = 0;
  /// Gives every rank the bytes of each, in order of rank. Called only on the caller's thread.
  std::function<std::vector<Bytes>(ByteView)> all_gather;
};

/// A Publisher for weights that are spread over ranks. Each rank snapshots, compares and uploads
/// only its own shards, the lowest of any replicas does so for them all, and rank 0 commits. The
/// digest is that of the whole weights, and readers cannot tell how they were sharded.
///
/// Every rank must make every call, with the same options and step. What fails on one rank is
/// thrown on all, and the next call carries on. One step uploads at a time: `publish` waits for
/// the one before.
class ShardedPublisher {
 public:
  ShardedPublisher(const std::shared_ptr<Store>& store, Ranks ranks, PublisherOptions options = {});
  ShardedPublisher(ShardedPublisher&&) noexcept;
  ShardedPublisher& operator=(ShardedPublisher&&) noexcept;
  /// Abandons what is still uploading, and involves no other rank.
  ~ShardedPublisher();

  /// Between them, the ranks must cover each tensor. Two shards of it are equal or do not overlap.
  Published publish(const std::vector<Shard>& shards, int64_t step, bool anchor = false);
  std::optional<Version> flush();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
