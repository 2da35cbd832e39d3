#pragma once

#include "stream/fleet/board.h"
#include "stream/log/commit_log.h"

namespace weightpulse {

/// All of a status but its workers.
StreamStatus describe_head(const StreamContext& context, const Record& head);

/// For the publisher, which also tidies. Empty if nothing has been published.
std::vector<WorkerStatus> read_workers(const StreamContext& context);

/// Whether `count` of them hold `sequence` or a newer version; with none, all, and at least one.
bool have_reached(const std::vector<WorkerStatus>& workers, uint64_t sequence,
                  std::optional<uint64_t> count);

}  // namespace weightpulse
