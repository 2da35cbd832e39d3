#pragma once

#include "codec/segment.h"

namespace weightpulse {

/// A cell that a GPU compared, and its coded changes.
struct GpuSegment {
  EncodedSegment segment;
  Buffer<uint8_t> bytes;  ///< Those of `segment`.
};

/// Has an entry for each of `cells`, or none if no GPU holds any. An entry is empty if the host
/// must do the cell: its old and new bytes are not on one GPU, or too much of it changed.
std::vector<std::optional<GpuSegment>> encode_on_gpus(const Source& before, const Source& after,
                                                      const std::vector<Cell>& cells, Codec codec,
                                                      const Execution& execution, GpuEdits* edits);

/// A task for lanes that are coded so.
gpu::Task task_for(const gpu::Region& held, DType dtype, Coding coding, size_t number);

}  // namespace weightpulse
