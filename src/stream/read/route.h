#pragma once

#include <map>
#include <set>

#include "stream/format/record.h"

namespace weightpulse {

/// What is known of a stream. Routes, merges and prunes are planned by pure functions of a History.
struct History {
  Catalog catalog;
  /// The records that were requested, by sequence number. An empty entry could not be read.
  std::map<uint64_t, std::optional<Record>> records = {};
  /// The keys of objects that turned out to be missing or damaged.
  std::set<std::string> unusable = {};
  /// The bytes of each object that an earlier try has downloaded, by key.
  std::map<std::string, uint64_t> at_hand = {};
  std::vector<StoredLink> tagged = {};  ///< The links of the tags that were asked for.
  bool has_start = false;               ///< The weights that the stream starts from may be at hand.

  /// The cost of `link` in bytes, less the bytes that are already downloaded.
  uint64_t cost(const StoredLink& link) const;
  /// Every known patch and anchor that leads to an offered version.
  std::vector<StoredLink> links() const;
  /// The record of version 1, if that version is offered and is a patch from the stream's start.
  const Record* first_from_start() const;
};

/// Whether `link` stands for the stream's start, which is in no store.
inline bool is_start(const StoredLink& link) { return link.to == 0; }

struct Route {
  enum Status : uint8_t { kFound, kImpossible, kNeedsRecord };
  Status status = kImpossible;
  std::vector<StoredLink> links = {};  ///< In the order in which they apply.
  uint64_t needed = 0;  ///< The record that must be read before the answer is certain.

  uint64_t cost() const;
};

/// The cheapest route to `wanted` from weights with the digest `held`, or from nothing. The search
/// runs backwards, so it never needs a record that could not be part of the answer.
Route plan_sync(const History& history, const std::optional<Digest>& held, const Version& wanted);

}  // namespace weightpulse
