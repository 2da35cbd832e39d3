#pragma once

#include <set>

#include "group/replicas.h"
#include "stream/publish/shard_plan.h"

namespace weightpulse {

/// Finds ranks that give different bits for the same part of a tensor, in one step.
class ReplicaCheck {
 public:
  /// The replicas of the `exempt` tensors may differ.
  explicit ReplicaCheck(Execution execution, std::span<const std::string> exempt = {})
      : execution_(std::move(execution)), exempt_(exempt.begin(), exempt.end()) {}

  /// Hashes the shards of `share` that another rank holds too.
  void add(const Share& share, const ShardPlan& plan);
  /// Hashes the only tensor of `share`, as piece number `piece` of tensor number `tensor`.
  void add(const Share& share, size_t tensor, uint64_t piece);
  /// Every rank calls this, and all throw BaseMismatch if any replicas differ.
  void finish(Group& group, const Schema& schema) const;

 private:
  Execution execution_;
  std::set<std::string> exempt_;
  std::vector<PieceChecksum> checksums_;
};

}  // namespace weightpulse
