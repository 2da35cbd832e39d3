#pragma once

#include "stream/log/catalog.h"
#include "stream/maintain/retention.h"

namespace weightpulse {

/// As `prune`, for a caller that has the head.
Pruned prune_stream(const StreamContext& context, const Record& head,
                    const RetentionPolicy& retention, bool dry_run);

/// Ends the reservations that are older than `grace`, and deletes the objects that no tag needs.
/// Returns their keys.
std::vector<std::string> prune_tags(const StreamContext& context, const Record& head, Seconds grace,
                                    bool dry_run);

}  // namespace weightpulse
