#pragma once

#include <weightpulse/placement.h>

#include "placed/memory.h"

namespace weightpulse {

/// What a model does with a tensor. Where ranks differ, the later one holds.
enum class TensorUse : uint8_t { kUnknown, kUnused, kPlaced, kTransformed, kRearranged };

/// How all ranks together hold the tensors. Their boxes are cut along each other's edges, so that
/// any two pieces are replicas or have nothing in common.
struct Tiling {
  std::vector<TensorUse> uses;
  std::vector<bool> is_used_here;
  std::vector<bool> is_covered;  ///< Every element of the tensor lies in some box.
  std::vector<HeldBox> parts;    ///< This rank's.
  /// Tensors that have memory in common on this rank.
  std::vector<std::pair<size_t, size_t>> tied;
};

// Every rank calls these, within Group::together.

/// Throws SchemaMismatch for a box that the stream does not have, and InvalidArgument for a
/// malformed one.
Tiling make_tiling(Group& group, const Schema& schema, Placements own);

/// For each tensor; empty if no part holds it, or its replicas differ.
using TensorCrcs = std::vector<std::optional<uint64_t>>;

/// Adds up the `remainders` of each rank's parts, counting replicas once. Empty if a rank has none
/// to give.
std::optional<TensorCrcs> combine_remainders(Group& group, const PlacedMemory& memory,
                                             const std::vector<uint64_t>* remainders);

}  // namespace weightpulse
