#pragma once

#include <ranges>

#include "tensor/share.h"

namespace weightpulse {

/// Which rank publishes which ranges of each tensor, as one rank knows it.
struct ShardPlan {
  Schema schema;
  Ties ties;
  std::vector<std::vector<Range>> ranges;  ///< For each rank, in rising order.
  /// For each tensor, whether several ranks hold the same shard.
  std::vector<bool> has_replicas = {};
  unsigned rank = 0;
  /// For each tensor, whether this rank passes it, even as an empty shard.
  std::vector<bool> is_held = {};
  Bytes description = {};  ///< This rank's share, as `describe_share` gives it.

  const std::vector<Range>& own() const { return ranges[rank]; }
  /// The indexes in `own()` of the ranges of `tensor`, or of the tensor that it is tied to.
  std::ranges::iota_view<size_t, size_t> own_of(size_t tensor) const;
};

/// What a rank holds, for `plan_shards`. Tensors stay untied if `earlier` has them untied.
Bytes describe_share(const Share& share, const ShardPlan& earlier = {});

/// Gives each shard to the lowest rank that holds it. Throws SchemaMismatch if the ranks disagree
/// on a tensor, and InvalidArgument if their shards overlap or leave a gap.
ShardPlan plan_shards(std::span<const Bytes> descriptions);

/// Exchanges the ranks' descriptions, and calls `plan_shards` on them. Collective.
ShardPlan agree_on_plan(Group& group, const Share& share, const ShardPlan& earlier);

}  // namespace weightpulse
