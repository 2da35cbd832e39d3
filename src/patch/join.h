#pragma once

#include "patch/encode.h"
#include "tensor/ranges.h"

namespace weightpulse {

/// Ranges of the weights, in rising order, that were encoded as tensors of their own.
struct Part {
  std::vector<Range> ranges;
  Encoded encoded;
};

/// The next `size` bytes of the segments of one part.
struct Run {
  size_t part;
  uint64_t size;
};

struct Joined {
  Encoded encoded;        ///< As if all the weights had been encoded together.
  std::vector<Run> runs;  ///< The order of the parts' bytes in the joined patch.
};

/// Together, `parts` must cover each untied tensor exactly once.
Joined join(const Schema& schema, const Ties& ties, std::span<const Part> parts);

}  // namespace weightpulse
