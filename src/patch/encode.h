#pragma once

#include "patch/container.h"
#include "patch/gpu_edits.h"

namespace weightpulse {

/// The changes of a patch, ready to be written over its base.
struct Edits {
  std::vector<Cell> cells;
  std::vector<Edit> edits;  ///< One for each cell; empty if the cell's changes are `on_gpus`.
  GpuEdits on_gpus = {};
};

/// The result of encoding some tensors, apart from the bytes of the segments.
struct Encoded {
  uint64_t changed = 0;
  std::vector<uint64_t> old_crcs;  ///< Of each tensor.
  std::vector<uint64_t> new_crcs;
  std::vector<Segment> segments;
};

/// Writes an anchor's segments, without header or index. Diff does the same for a patch.
Encoded write_anchor_segments(const Source& weights, const Execution& execution, const Sink& sink);

Index index_of(Schema schema, Ties ties, Codec codec, Encoded encoded, bool is_anchor);

/// Writes the patch from `before` to `after`, or with no `before` an anchor, and returns its index.
/// Also fills `edits`, unless null. Throws SchemaMismatch.
Index write_patch(const Source* before, const Source& after, Codec codec,
                  const Execution& execution, const Sink& sink, Edits* edits = nullptr);

}  // namespace weightpulse
