#pragma once

#include <weightpulse/patch.h>

namespace weightpulse {

/// Frees the changes that an update has on GPUs. It must have been committed.
void free_gpu_memory(const Update::State& committed);

}  // namespace weightpulse
