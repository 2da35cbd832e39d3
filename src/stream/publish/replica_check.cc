#include "stream/publish/replica_check.h"

#include "base/text.h"

namespace weightpulse {

void ReplicaCheck::add(const Share& share, const ShardPlan& plan) {
  const size_t start = checksums_.size();
  std::vector<Range> ranges;
  for (size_t i = 0; i < share.wholes().size(); ++i) {
    const std::string& name = share.wholes()[i].name;
    const std::optional<size_t> t = find_tensor(plan.schema, name);
    if (!t || !plan.has_replicas[*t] || share.size(i) == 0 || exempt_.contains(name)) continue;
    ranges.push_back({i, 0, share.size(i)});
    checksums_.push_back({*t, share.offset(i), 0});
  }
  if (ranges.empty()) return;
  const std::vector<uint64_t> crcs = scan_crcs(RangeSource(share.source(), ranges), execution_);
  for (size_t r = 0; r < crcs.size(); ++r) checksums_[start + r].value = crcs[r];
}

void ReplicaCheck::add(const Share& share, size_t tensor, uint64_t piece) {
  checksums_.push_back({tensor, piece, scan_crcs(share.source(), execution_).front()});
}

void ReplicaCheck::finish(Group& group, const Schema& schema) const {
  const auto differences =
      pool_checksums(group, checksums_).value_or(PooledChecksums()).differences;
  if (differences.empty()) return;
  const auto& [tensor, first_rank, other_rank] = differences.front();
  throw BaseMismatch(concat(
      "tensor ", quote(schema[tensor].name), " differs between ranks ", first_rank, " and ",
      other_rank, differences.size() > 1 ? concat(", as do ", differences.size() - 1, " more") : "",
      "; if it is a shard of a larger one, give it as a Shard"));
}

}  // namespace weightpulse
