#include "stream/maintain/anchor_policy.h"

#include <algorithm>

namespace weightpulse {

namespace {

/// Joining may cost `share` of the dense size. Where patches are large, an anchor that often would
/// cost more than it saves, so joining may always cost about an anchor and eight patches.
bool anchor_due(const Record& record, uint64_t join_bytes, double share) {
  const auto dense = static_cast<double>(record.dense_bytes);
  const auto patch = static_cast<double>(record.link.cost());
  return record.link.from != 0 &&
         static_cast<double>(join_bytes) > std::max(share * dense, 0.7 * dense + 8 * patch);
}

}  // namespace

bool publisher_anchor_due(const Record& record, uint64_t join_bytes) {
  return anchor_due(record, join_bytes, 1.4);
}
bool merge_anchor_due(const Record& record, uint64_t join_bytes) {
  return anchor_due(record, join_bytes, 0.8);
}

}  // namespace weightpulse
