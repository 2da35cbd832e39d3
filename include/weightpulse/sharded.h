#pragma once

#include <weightpulse/publisher.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// A Publisher for weights that are spread over ranks. Each rank snapshots, compares and uploads
/// only its own shards, and rank 0 commits. The digest is that of the whole weights, and readers
/// cannot tell how they were sharded. Replicas are sent once, and replicas that are found to differ
/// are a BaseMismatch.
///
/// Every rank must make every call but `backlog`, with the same options and step. What fails on one
/// rank is thrown on all, and the next call carries on. No rank waits for the store inside
/// `all_gather`. With `keep_every_step`, `publish` waits for the upload of the step before.
class ShardedPublisher : public Publisher {
 public:
  ShardedPublisher(std::shared_ptr<Store> store, Ranks ranks, const PublisherOptions& options = {});
  ShardedPublisher(std::shared_ptr<Store> store, std::shared_ptr<Group> group,
                   const PublisherOptions& options = {});

  using Publisher::publish;
  /// Together, the ranks must cover each tensor. Two shards must be replicas or not overlap.
  Published publish(const std::vector<Shard>& shards, int64_t step,
                    const PublishOptions& options = {});
};

#pragma GCC visibility pop

}  // namespace weightpulse
