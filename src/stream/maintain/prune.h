#pragma once

#include "stream/log/catalog.h"
#include "stream/maintain/retention.h"

namespace weightpulse {

/// As `prune`, for a caller that has the head.
Pruned prune_stream(const StreamContext& context, const Record& head,
                    const RetentionPolicy& retention, bool dry_run);

}  // namespace weightpulse
