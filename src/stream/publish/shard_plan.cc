#include "stream/publish/shard_plan.h"

#include <map>
#include <set>

#include "base/text.h"

namespace weightpulse {
namespace {

/// What the ranks say of one tensor.
struct Held {
  TensorInfo info;
  /// The lowest rank that holds each shard, by offset and size. Replicas may differ, as DDP's
  /// buffers do, and must not be published as a blend.
  std::map<std::pair<uint64_t, uint64_t>, size_t> owners = {};
  size_t holders = 0;  ///< How many ranks hold any of the tensor's elements.
  /// From each rank, the first name that shares the tensor's memory.
  std::set<std::string> firsts = {};
};

std::map<std::string, Held> read_descriptions(std::span<const Bytes> descriptions) {
  std::map<std::string, Held> tensors;
  for (size_t rank = 0; rank < descriptions.size(); ++rank) {
    Schema own;
    for (WireReader in(descriptions[rank]); !in.rest().empty();) {
      read_next_tensor(in, own);
      Held& held = tensors.try_emplace(own.back().name, Held{own.back()}).first->second;
      check_same_schema({held.info}, "an earlier rank", {own.back()}, concat("rank ", rank));
      const uint64_t offset = in.varint();
      const uint64_t size = in.varint();
      const std::string_view first = as_text(in.sized());
      if (size == 0) continue;
      held.owners.try_emplace({offset, size}, rank);
      ++held.holders;
      held.firsts.emplace(first);
    }
  }
  return tensors;
}

}  // namespace

std::ranges::iota_view<size_t, size_t> ShardPlan::own_of(size_t tensor) const {
  const auto found = std::ranges::equal_range(own(), ties[tensor], {}, &Range::tensor);
  return std::views::iota(static_cast<size_t>(found.begin() - own().begin()),
                          static_cast<size_t>(found.end() - own().begin()));
}

Bytes describe_share(const Share& share, const ShardPlan& earlier) {
  Buffer<uint8_t> description;
  WireWriter out(description);
  std::map<std::tuple<size_t, uint64_t, size_t>, size_t> firsts;
  for (size_t i = 0; i < share.wholes().size(); ++i) {
    const TensorInfo& whole = share.wholes()[i];
    const std::optional<size_t> known = find_tensor(earlier.schema, whole.name);
    const std::tuple memory(share.source().ties()[i], share.offset(i),
                            known ? earlier.ties[*known] : SIZE_MAX);
    write_tensor_info(whole, out);
    out.varint(share.offset(i));
    out.varint(share.size(i));
    out.sized(as_bytes(share.wholes()[firsts.try_emplace(memory, i).first->second].name));
  }
  return {description.begin(), description.end()};
}

ShardPlan plan_shards(std::span<const Bytes> descriptions) {
  const std::map<std::string, Held> tensors = read_descriptions(descriptions);
  ShardPlan plan = {{}, {}, std::vector<std::vector<Range>>(descriptions.size())};
  for (const auto& [name, held] : tensors) {
    std::vector<Placement> boxes;
    boxes.reserve(held.owners.size());
    for (const auto& [place, owner] : held.owners)
      boxes.push_back(flat_box(held.info, place.first, place.second));
    check_cover(held.info, boxes, "shards");
    plan.has_replicas.push_back(held.holders > held.owners.size());
    const size_t t = plan.schema.size();
    plan.schema.push_back(held.info);
    const size_t first =
        held.firsts.size() == 1 ? find_tensor(plan.schema, *held.firsts.begin()).value_or(t) : t;
    const bool is_tied = first != t && plan.schema[first].dtype == held.info.dtype &&
                         plan.schema[first].shape == held.info.shape;
    plan.ties.push_back(is_tied ? plan.ties[first] : t);
    if (is_tied) continue;
    for (const auto& [place, owner] : held.owners) {
      const auto [offset, size] = place;
      const uint64_t lead = std::min(size, (kCellBytes - offset % kCellBytes) % kCellBytes);
      if (lead != 0) plan.ranges[owner].push_back({t, offset, lead});
      if (lead != size) plan.ranges[owner].push_back({t, offset + lead, size - lead});
    }
  }
  return plan;
}

ShardPlan agree_on_plan(Group& group, const Share& share, const ShardPlan& earlier) {
  check_limits(share.wholes());
  ShardPlan plan = plan_shards(group.exchange(describe_share(share, earlier)));
  check_limits(plan.schema);
  plan.rank = group.rank();
  for (const TensorInfo& tensor : plan.schema)
    plan.is_held.push_back(find_tensor(share.wholes(), tensor.name).has_value());
  plan.description = describe_share(share, plan);
  return plan;
}

}  // namespace weightpulse
