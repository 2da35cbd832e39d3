#pragma once

#include "stream/subscribe/engine_load.h"

namespace weightpulse {

/// The holder for an engine with a host copy, which fills `load`. The first rank to arrive updates
/// the copy, and leaves the changes in the folder for the other ranks. An empty copy starts from
/// the checkpoint at `seed`, if there is one.
std::unique_ptr<Holder> host_copy_holder(SyncedFolder& folder, EngineLoad& load, HeldManifest held,
                                         fs::path seed = {});

}  // namespace weightpulse
