#pragma once

#include <weightpulse/placement.h>

#include "placed/memory.h"

namespace weightpulse {

/// What a model does with a tensor. Where ranks differ, the value that is later in this list wins.
enum class TensorUse : uint8_t { kUnknown, kUnused, kPlaced, kShadowed, kTransformed, kRearranged };

/// How all ranks together hold the tensors. Their boxes are cut along each other's edges, so that
/// any two pieces are replicas or have nothing in common.
struct Tiling {
  std::vector<TensorUse> uses;
  std::vector<bool> is_used_here;
  std::vector<bool> is_covered;             ///< Every element of the tensor lies in some box.
  std::vector<HeldBox> parts;               ///< This rank's boxes, cut into tiles.
  std::vector<std::vector<size_t>> layers;  ///< The tensors of each of this rank's layers.
  /// Tensors that have memory in common on this rank.
  std::vector<std::pair<size_t, size_t>> tied;
};

// Every rank calls these, within Group::together.

/// Throws SchemaMismatch for a box that the stream does not have, and InvalidArgument for a
/// malformed one.
Tiling make_tiling(Group& group, const Schema& schema, Placements own);

/// The CRC of each tensor. An entry is empty if no box holds the tensor, or if its replicas differ.
using TensorCrcs = std::vector<std::optional<uint64_t>>;

/// Combines the `remainders` of all ranks' boxes into each tensor's CRC, counting replicas once.
/// Empty if any rank passes null.
std::optional<TensorCrcs> combine_remainders(Group& group, const PlacedMemory& memory,
                                             const std::vector<uint64_t>* remainders);

}  // namespace weightpulse
