#pragma once

#include <map>
#include <set>

#include "stream/record.h"

/// Every decision about a stream, as pure functions of what is known of it.
namespace weightpulse {

struct History {
  Catalog catalog;
  /// The records that have been looked for. An empty one could not be read.
  std::map<uint64_t, std::optional<Record>> records = {};
  /// The keys of objects that turned out to be missing or damaged.
  std::set<std::string> unusable = {};

  /// Every known patch and anchor that leads to an offered version.
  std::vector<Edge> edges() const;
};

struct Route {
  enum Status : uint8_t { kFound, kImpossible, kNeedsRecord };
  Status status = kImpossible;
  std::vector<Edge> edges = {};  ///< In the order in which they apply.
  uint64_t needed = 0;           ///< The record that must be read before the answer is certain.

  uint64_t cost() const;
};

/// The cheapest way to `wanted` from weights with the digest `held`, or from nothing.
/// It searches backwards, so it never needs a record that could not be part of the answer.
Route plan_sync(const History& history, const std::optional<Digest>& held, const Version& wanted);

/// Whether the publisher should follow `record` with an anchor, if joining costs `join_bytes`.
bool publisher_anchor_due(const Record& record, uint64_t join_bytes);
/// The same for `merge`, which is quicker to act, so that the publisher never has to.
bool merge_anchor_due(const Record& record, uint64_t join_bytes);

/// The pairs of versions that still lack a merged patch, shortest span first.
std::vector<Link> plan_merge(const History& history, std::span<const uint64_t> spans,
                             uint64_t newest);

/// Throws InvalidArgument for one that would keep nothing.
void check_retention(const Retention& retention);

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
