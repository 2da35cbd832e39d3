#pragma once

#include "stream/format/record.h"

namespace weightpulse {

/// Whether the publisher should follow `record` with an anchor, if joining costs `join_bytes`.
bool publisher_anchor_due(const Record& record, uint64_t join_bytes);
/// As `publisher_anchor_due`, for `merge`. Its threshold is lower, so that the publisher never has
/// to act.
bool merge_anchor_due(const Record& record, uint64_t join_bytes);

}  // namespace weightpulse
