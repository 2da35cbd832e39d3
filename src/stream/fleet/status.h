#pragma once

#include "stream/fleet/lineage.h"
#include "stream/log/commit_log.h"

namespace weightpulse {

/// The stream's status, without its workers.
StreamStatus describe_head(const StreamContext& context, const Record& head);

}  // namespace weightpulse
