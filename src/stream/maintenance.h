#pragma once

#include "stream/ledger.h"
#include "stream/objects.h"

namespace weightpulse {

/// Stores a merged patch or anchor and lists it in the catalog. `edge` lacks only its object.
Edge add_shortcut(const Ledger& ledger, const Record& head, Edge edge, const Upload& upload);

Pruned prune_stream(const Ledger& ledger, const Record& head, const Retention& retention,
                    bool dry_run);

}  // namespace weightpulse
