#pragma once

#include "stream/read/route.h"

namespace weightpulse {

/// Throws InvalidArgument if `retention` would keep nothing.
void check_retention(const Retention& retention);

/// Takes each field from `given` if it is set there, and otherwise from the stream's `remembered`.
RetentionPolicy resolve_retention(const Retention& given, const RetentionPolicy& remembered);

/// The first version to keep offering. `history` must hold all the records that are offered now.
uint64_t plan_oldest(const History& history, const RetentionPolicy& retention, uint64_t newest);

/// Stops offering the versions before `oldest`. Returns whether that changed anything.
bool withdraw(Catalog& catalog, uint64_t oldest, const RetentionPolicy& retention, double now);

/// The *floor*: every version before it was withdrawn at least a grace period ago.
uint64_t plan_floor(const Catalog& catalog, const RetentionPolicy& retention, double now);

/// Which of `keys` to delete, given the record at the floor.
std::vector<std::string> plan_removals(const std::vector<std::string>& keys, const Record& floor,
                                       uint64_t generation);

}  // namespace weightpulse
