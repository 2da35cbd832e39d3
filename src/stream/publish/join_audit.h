#pragma once

#include <set>

#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// Notices when the store loses something on a new worker's route, as to a bucket's expiry rule.
class JoinAudit {
 public:
  explicit JoinAudit(const StreamContext& context) : context_(context) {}

  /// Called before each commit: whether the route must be worked out again. It lists the store,
  /// the more seldom the larger that is.
  bool is_in_doubt();
  /// The cost of the cheapest whole route to `next`, which is about to be committed.
  std::optional<uint64_t> measure(const Record& next);
  /// Extends the route by a commit.
  void note_commit(const Record& record);

 private:
  std::set<std::string> list() const;
  bool is_there(const std::set<std::string>& listed, const std::string& key) const;

  const StreamContext& context_;
  std::set<std::string> keys_;  ///< Of the route. Empty if none is known.
  uint64_t commits_to_skip_ = 0;
};

}  // namespace weightpulse
