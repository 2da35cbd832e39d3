#pragma once

#include <weightpulse/group.h>
#include <weightpulse/publisher.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// One rank's share of a tensor: contiguous bytes of it, which may be none or all.
struct Shard {
  TensorInfo info;  ///< Of the whole tensor.
  uint64_t offset = 0;
  ByteView data;
  std::shared_ptr<Device> device = {};  ///< Where `data` lies. Null for the host.

  static constexpr auto released_fields() {
    return std::tuple(&Shard::info, &Shard::offset, &Shard::data);
  }
};

/// Takes one step's shards a few at a time, in any order. Each must come exactly once.
class ShardIntake {
 public:
  /// Returns once it is done with their memory. Only shards that come together can be tied.
  virtual void add(const std::vector<Shard>& shards) = 0;

 protected:
  ~ShardIntake() = default;
};

/// A Publisher for weights that are spread over ranks. Each rank snapshots, compares and uploads
/// only its own shards, the lowest of any replicas does so for them all, and rank 0 commits. The
/// digest is that of the whole weights, and readers cannot tell how they were sharded.
///
/// Every rank must make every call, with the same options and step. What fails on one rank is
/// thrown on all, and the next call carries on. No rank waits for the store inside `all_gather`.
/// With `keep_every_step`, one step uploads at a time: `publish` waits for the one before.
class ShardedPublisher {
 public:
  ShardedPublisher(const std::shared_ptr<Store>& store, Ranks ranks, PublisherOptions options = {});
  ShardedPublisher(const std::shared_ptr<Store>& store, std::shared_ptr<Group> group,
                   PublisherOptions options = {});
  ShardedPublisher(ShardedPublisher&&) noexcept;
  ShardedPublisher& operator=(ShardedPublisher&&) noexcept;
  /// As in Publisher. It involves no other rank.
  ~ShardedPublisher();

  /// Between them, the ranks must cover each tensor. Two shards of it are equal or do not overlap.
  Published publish(const std::vector<Shard>& shards, int64_t step, bool anchor = false);
  /// The same for shards that are never all at hand, as with Publisher.
  Published publish_in_turn(const std::function<void(ShardIntake&)>& fill, int64_t step,
                            bool anchor = false);
  /// Both, with metadata. That of rank 0 is kept.
  Published publish(const std::vector<Shard>& shards, int64_t step, bool anchor,
                    std::string_view metadata);
  Published publish_in_turn(const std::function<void(ShardIntake&)>& fill, int64_t step,
                            bool anchor, std::string_view metadata);
  std::optional<Version> flush();
  /// As in Publisher. Rank 0 reads the reports, and every rank gets its answer.
  std::vector<WorkerStatus> workers();
  bool wait_for(uint64_t sequence, std::optional<uint64_t> workers = {},
                Seconds timeout = Seconds::max());
  /// As in Publisher. None involves other ranks, which learn of commits only during other calls.
  uint64_t backlog() const;
  void describe(ModelDescription model);
  const std::vector<TensorInfo>& found_tensors() const;

 private:
  class Impl;
  struct Delete {
    void operator()(Impl* impl) const;
  };
  std::unique_ptr<Impl, Delete> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
