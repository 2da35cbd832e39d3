#pragma once

#include "stream/log/commit_log.h"

namespace weightpulse {

// The catalog is a second create-only log, so that maintenance never contends with the publisher.

/// The catalog as readers see it, which may lag. Throws CorruptData or TrustError.
Catalog read_catalog_strictly(const StreamContext& context, const std::string& stream);
/// As `read_catalog_strictly`, but a bad catalog counts as empty, with a warning.
Catalog read_catalog(const StreamContext& context, const std::string& stream);
/// Advances `known` to any later generations, without listing, and returns whether there were any.
/// A slow writer may overwrite the `catalog` key with an older copy, and die before repairing it.
bool look_past(const StreamContext& context, Catalog& known);
/// The catalog that was really committed last.
Catalog newest_catalog(const StreamContext& context, const std::string& stream);
/// Applies `change` to the newest catalog and commits the result, retrying if another writer got
/// there first. `change` returns whether it changed anything. A full catalog is thinned, and old
/// generations are deleted. Throws NotFound if the store has lost `head`, from which the change was
/// planned.
Catalog change_catalog(const StreamContext& context, const Record& head,
                       const std::function<bool(Catalog&)>& change);
/// Adds a merged patch or anchor, which is already stored, to the catalog.
void add_link(const StreamContext& context, const Record& head, const StoredLink& link);

}  // namespace weightpulse
