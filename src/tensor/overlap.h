#pragma once

#include "tensor/placement.h"

namespace weightpulse {

/// The addresses that a strided box takes: `run` consecutive addresses from `start`, repeated at
/// every sum of steps along the axes.
struct Footprint {
  struct Axis {
    uint64_t size;
    uint64_t stride;
  };

  /// The memory of a box that is not empty, and whose elements take `width` addresses each.
  static Footprint of(const void* space, const Placement& box, unsigned width);

  const void* space;  ///< Footprints in different spaces, such as devices, never meet.
  uint64_t start;
  uint64_t run;
  std::vector<Axis> axes = {};

  uint64_t last() const;
};

/// The indices of two footprints that share an address, or the same index twice if a footprint
/// overlaps itself. Strides so irregular that a long search cannot decide also count as an overlap.
std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const Footprint> all);

}  // namespace weightpulse
