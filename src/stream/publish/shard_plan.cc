#include "stream/publish/shard_plan.h"

#include <map>
#include <set>

#include "base/text.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

/// How many of a shard's bytes become one on the wire.
uint64_t narrowing(const Shard& shard, const TensorInfo& wire) {
  return shard.info.dtype == wire.dtype ? 1 : 2;
}

std::map<std::string_view, const Shard*> by_name(const std::vector<Shard>& shards) {
  std::map<std::string_view, const Shard*> sorted;
  for (const Shard& shard : shards) {
    if (!sorted.emplace(shard.info.name, &shard).second)
      throw InvalidArgument(concat("the name ", quote(shard.info.name), " appears twice"));
  }
  return sorted;
}

/// What the ranks say of one tensor.
struct Held {
  TensorInfo info;
  /// The lowest rank with each offset and size. Replicas may differ, as DDP's buffers do, and must
  /// not be published as a blend.
  std::map<std::pair<uint64_t, uint64_t>, size_t> owners = {};
  std::set<std::string> firsts = {};  ///< The names whose memory it shares, on each rank.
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
      held.firsts.emplace(first);
    }
  }
  return tensors;
}

void check_cover(const Held& held) {
  uint64_t end = 0;
  for (const auto& [place, owner] : held.owners) {
    if (place.first < end)
      throw InvalidArgument(
          concat("the shards of tensor ", quote(held.info.name), " overlap at byte ", place.first));
    if (place.first > end) break;
    end += place.second;
  }
  if (end != held.info.bytes())
    throw InvalidArgument(
        concat("no rank holds tensor ", quote(held.info.name), " from byte ", end));
}

}  // namespace

Bytes describe_shards(const std::vector<Shard>& shards, const Cast& cast) {
  Buffer<uint8_t> description;
  WireWriter out(description);
  std::map<std::tuple<const uint8_t*, size_t, uint64_t, DType>, std::string_view> first_at;
  for (const auto& [name, shard] : by_name(shards)) {
    check_name(shard->info.name);
    const uint64_t size = shard->data.size();
    const unsigned unit = element_bytes(shard->info.dtype);
    if (size != 0 && (shard->data.data() == nullptr || shard->offset > shard->info.bytes() ||
                      size > shard->info.bytes() - shard->offset || shard->offset % unit != 0 ||
                      size % unit != 0)) {
      throw InvalidArgument(concat(size, " bytes at ", shard->offset, " are no shard of tensor ",
                                   quote(name), ", which is ", describe(shard->info)));
    }
    const TensorInfo wire = cast_schema({shard->info}, cast).front();
    write_tensor_info(wire, out);
    out.varint(shard->offset / narrowing(*shard, wire));
    out.varint(size / narrowing(*shard, wire));
    out.sized(as_bytes(
        first_at.try_emplace({shard->data.data(), size, shard->offset, shard->info.dtype}, name)
            .first->second));
  }
  return {description.begin(), description.end()};
}

ShardPlan plan_shards(std::span<const Bytes> descriptions) {
  const std::map<std::string, Held> tensors = read_descriptions(descriptions);
  ShardPlan plan = {{}, {}, std::vector<std::vector<Range>>(descriptions.size())};
  for (const auto& [name, held] : tensors) {
    check_cover(held);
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

Weights views_of(const std::vector<Shard>& shards, const Schema& wire,
                 std::span<const Range> ranges) {
  const auto sorted = by_name(shards);
  Weights views;
  for (TensorInfo& flat : schema_of_ranges(wire, ranges)) {
    const Range& range = ranges[views.size()];
    const Shard& shard = *sorted.at(wire[range.tensor].name);
    const uint64_t scale = narrowing(shard, wire[range.tensor]);
    if (scale != 1) flat.dtype = shard.info.dtype;
    views.push_back({std::move(flat),
                     shard.data.subspan(scale * range.offset - shard.offset, scale * range.size)});
  }
  return views;
}

}  // namespace weightpulse
