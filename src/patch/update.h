#pragma once

#include <weightpulse/patch.h>

#include "tensor/memory_source.h"

namespace weightpulse {

/// As the public `prepare`, for weights that have been checked already.
Update prepare(std::span<const Patch> patches, std::shared_ptr<const MemoryTarget> weights,
               const Execution& execution);

/// Frees the changes that an update has on GPUs. The update must have been committed.
void free_gpu_memory(const Update::State& committed);

}  // namespace weightpulse
