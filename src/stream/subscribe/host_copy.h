#pragma once

#include "stream/subscribe/engine_load.h"

namespace weightpulse {

/// The holder for an engine with a host copy. The first rank to come advances the copy, and leaves
/// the changes there for the others. It fills `load`. An empty copy starts from any checkpoint at
/// `seed`.
std::unique_ptr<Holder> host_copy_holder(SyncedFolder& folder, EngineLoad& load, HeldOutline held,
                                         fs::path seed = {});

}  // namespace weightpulse
