#pragma once

#include "stream/ledger.h"
#include "stream/objects.h"

namespace weightpulse {

/// Lists a stored merged patch or anchor in the catalog.
void add_shortcut(const Ledger& ledger, const Record& head, const Edge& edge);

Pruned prune_stream(const Ledger& ledger, const Record& head, const Retention& retention,
                    bool dry_run);

}  // namespace weightpulse
