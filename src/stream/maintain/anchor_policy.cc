#include "stream/maintain/anchor_policy.h"

#include <algorithm>

namespace weightpulse {

namespace {

/// An anchor is due once joining costs more than `share` of the dense size. With large patches,
/// such frequent anchors would cost more than they save, so about an anchor and eight patches is
/// always allowed.
bool anchor_due(const Record& record, uint64_t join_bytes, double share) {
  const auto dense = static_cast<double>(record.dense_bytes);
  const auto patch = static_cast<double>(record.link.cost());
  return !record.link.is_anchor() &&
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
