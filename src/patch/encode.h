#pragma once

#include "patch/container.h"

namespace weightpulse {

/// The changes of a patch, ready to be written over its base.
struct Edits {
  std::vector<Cell> cells;
  std::vector<Edit> edits;  ///< One for each cell.
};

/// Writes the patch from `before` to `after`, or with no `before` an anchor, and returns its index.
/// Fills any `edits` as well. Throws SchemaMismatch.
Index write_patch(const Source* before, const Source& after, Codec codec,
                  const Execution& execution, const Sink& sink, Edits* edits = nullptr);

}  // namespace weightpulse
