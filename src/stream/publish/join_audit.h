#pragma once

#include <set>

#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// Notices when the store loses a key on a new worker's route, such as to a bucket's expiry rule.
class JoinAudit {
 public:
  explicit JoinAudit(const StreamContext& context) : context_(context) {}

  /// Call before each commit. Returns whether the route must be worked out again. This lists the
  /// store, less often the more keys the store has.
  bool is_in_doubt();
  /// The cost of the cheapest intact route to `next`, which is about to be committed. Empty if
  /// there is no such route.
  std::optional<uint64_t> measure(const Record& next);
  /// Extends the route by a commit.
  void note_commit(const Record& record);

 private:
  std::set<std::string> list() const;
  bool is_there(const std::set<std::string>& listed, const std::string& key) const;

  const StreamContext& context_;
  std::set<std::string> keys_;  ///< The keys on the route. Empty if no route is known.
  uint64_t commits_to_skip_ = 0;
};

}  // namespace weightpulse
