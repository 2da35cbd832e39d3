#pragma once

#include <ranges>

#include "stream/publish/share.h"

namespace weightpulse {

/// Who publishes what, as one rank knows it.
struct ShardPlan {
  Schema schema;
  Ties ties;
  std::vector<std::vector<Range>> ranges;  ///< For each rank, in rising order.
  std::vector<bool> has_replicas = {};     ///< Whether several ranks hold one shard of each tensor.
  unsigned rank = 0;
  std::vector<bool> is_held = {};  ///< Whether this rank passes each tensor, even an empty shard.
  Bytes description = {};          ///< Of this rank's share.

  const std::vector<Range>& own() const { return ranges[rank]; }
  /// The places in `own()` of a tensor's ranges, or of those of the tensor that it is tied to.
  std::ranges::iota_view<size_t, size_t> own_of(size_t tensor) const;
};

/// What a rank holds, for `plan_shards`. Tensors stay untied if `earlier` has them untied.
Bytes describe_share(const Share& share, const ShardPlan& earlier = {});

/// Gives each shard to the lowest rank with it. Throws SchemaMismatch if the ranks disagree on a
/// tensor, and InvalidArgument if their shards overlap or leave a gap.
ShardPlan plan_shards(std::span<const Bytes> descriptions);

/// The same among the ranks of a group.
ShardPlan agree_on_plan(Group& group, const Share& share, const ShardPlan& earlier);

}  // namespace weightpulse
