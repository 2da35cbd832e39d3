#pragma once

#include "stream/format/record.h"

namespace weightpulse {

/// Whether the publisher should follow `record` with an anchor, if joining costs `join_bytes`.
bool publisher_anchor_due(const Record& record, uint64_t join_bytes);
/// The same for `merge`, which is quicker to act, so that the publisher never has to.
bool merge_anchor_due(const Record& record, uint64_t join_bytes);

}  // namespace weightpulse
