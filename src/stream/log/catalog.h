#pragma once

#include "stream/log/commit_log.h"

namespace weightpulse {

// The catalog is a second create-only log, so that maintenance never contends with the publisher.

/// The catalog as readers see it, which may lag. Throws CorruptData or TrustError.
Catalog read_catalog_strictly(const StreamContext& context, const std::string& stream);
/// The same, but a bad one counts as empty, with a warning.
Catalog read_catalog(const StreamContext& context, const std::string& stream);
/// Moves on to any later generations, without listing, and returns whether there were any. A slow
/// writer may overwrite the copy with an older one, and die before it repairs that.
bool look_past(const StreamContext& context, Catalog& known);
/// The catalog that was really committed last.
Catalog newest_catalog(const StreamContext& context, const std::string& stream);
/// Commits what `change` makes of the newest catalog, again if somebody else got there first.
/// `change` returns whether it changed anything. A full catalog is thinned, and old ones deleted.
/// Throws NotFound if the store has lost `head`, from which the change was planned.
Catalog change_catalog(const StreamContext& context, const Record& head,
                       const std::function<bool(Catalog&)>& change);
/// Lists a stored merged patch or anchor.
void add_link(const StreamContext& context, const Record& head, const StoredLink& link);

}  // namespace weightpulse
