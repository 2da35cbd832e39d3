#pragma once

#include "stream/read/route.h"

namespace weightpulse {

/// Throws InvalidArgument for one that would keep nothing.
void check_retention(const Retention& retention);

/// `given`, as far as it says anything, and otherwise what the stream remembers.
Retention resolve_retention(const Retention& given, const Retention& remembered);

/// The first version to keep offering. `history` must hold the records from its oldest on.
uint64_t plan_oldest(const History& history, const Retention& retention, uint64_t newest);

/// Stops offering the versions before `oldest`. Returns whether that changed anything.
bool withdraw(Catalog& catalog, uint64_t oldest, const Retention& retention, double now);

/// The versions before this one were withdrawn at least a grace period ago.
uint64_t plan_floor(const Catalog& catalog, const Retention& retention, double now);

/// Which of `keys` to delete, given the record at the floor.
std::vector<std::string> plan_removals(const std::vector<std::string>& keys, const Record& floor,
                                       uint64_t generation);

}  // namespace weightpulse
