#pragma once

#include <weightpulse/sharded.h>

#include "tensor/ranges.h"

namespace weightpulse {

/// What a rank holds, at the wire dtype, for `plan_shards`. Throws InvalidArgument.
Bytes describe_shards(const std::vector<Shard>& shards, const Cast& cast);

/// Who publishes what.
struct ShardPlan {
  Schema schema;
  Ties ties;
  std::vector<std::vector<Range>> ranges;  ///< For each rank, in rising order.
};

/// Gives each shard to the lowest rank with it. Throws SchemaMismatch if the ranks disagree on a
/// tensor, and InvalidArgument if their shards overlap or leave a gap.
ShardPlan plan_shards(std::span<const Bytes> descriptions);

/// The bytes of `ranges` among `shards`, as the tensors of `schema_of_ranges` before any cast.
Weights views_of(const std::vector<Shard>& shards, const Schema& wire,
                 std::span<const Range> ranges);

}  // namespace weightpulse
