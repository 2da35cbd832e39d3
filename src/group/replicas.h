#pragma once

#include "group/collectives.h"

namespace weightpulse {

/// A checksum of one piece of a tensor. Pieces with the same `tensor` and `piece` are replicas.
struct PieceChecksum {
  size_t tensor;
  uint64_t piece;
  uint64_t value;
};

/// The checksums of all ranks.
struct PooledChecksums {
  /// Two ranks whose replicas of a tensor differ. The two are equal if one rank has both replicas.
  struct Difference {
    size_t tensor;
    size_t first_rank;
    size_t other_rank;
  };

  std::vector<PieceChecksum> pieces;    ///< The lowest rank's checksum of each piece, in order.
  std::vector<Difference> differences;  ///< At most one for each tensor, in order.
};

/// Every rank calls this within Group::together. The result is empty if any rank's `own` is empty.
std::optional<PooledChecksums> pool_checksums(Group& group,
                                              const std::optional<std::vector<PieceChecksum>>& own);

}  // namespace weightpulse
