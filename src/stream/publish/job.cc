#include "stream/publish/job.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/text.h"
#include "group/collectives.h"
#include "stream/format/splice.h"

namespace weightpulse {
namespace {

void write_part(const Encoded& encoded, const std::vector<ObjectRef>& objects, WireWriter& out) {
  out.varint(objects.size());
  for (const ObjectRef& object : objects) {
    out.sized(as_bytes(object.key));
    out.varint(object.size);
    out.sized(object.salt);
  }
  out.varint(encoded.changed);
  for (size_t r = 0; r < encoded.new_crcs.size(); ++r) {
    out.fixed(encoded.old_crcs[r]);
    out.fixed(encoded.new_crcs[r]);
  }
  for (const Segment& segment : encoded.segments) {
    for (const uint64_t field : {segment.range.tensor, segment.range.offset, segment.range.size,
                                 uint64_t{segment.stored_size}})
      out.varint(field);
    out.fixed(segment.coding);
    out.fixed(segment.check);
  }
}

std::vector<ObjectRef> read_part(WireReader in, Part& part) {
  std::vector<ObjectRef> objects(in.varint());
  for (ObjectRef& object : objects) {
    object = {std::string(as_text(in.sized())), in.varint()};
    std::ranges::copy(in.sized(), std::back_inserter(object.salt));
  }
  Encoded& encoded = part.encoded;
  encoded.changed = in.varint();
  for (size_t r = 0; r < part.ranges.size(); ++r) {
    encoded.old_crcs.push_back(in.fixed<uint64_t>());
    encoded.new_crcs.push_back(in.fixed<uint64_t>());
  }
  while (!in.rest().empty()) {
    const Cell range = {in.varint(), in.varint(), in.varint()};
    const auto size = static_cast<uint32_t>(in.varint());
    encoded.segments.push_back({range, in.fixed<Coding>(), 0, size, in.fixed<uint32_t>()});
  }
  return objects;
}

/// Lists the objects of all ranks in `all`, and makes the runs count among those.
std::vector<Run> runs_of_objects(const std::vector<Run>& of_ranks,
                                 const std::vector<std::vector<ObjectRef>>& by_rank,
                                 std::vector<ObjectRef>& all) {
  std::vector<size_t> next;
  std::vector<uint64_t> left;
  for (const std::vector<ObjectRef>& objects : by_rank) {
    next.push_back(all.size());
    std::ranges::copy(objects, std::back_inserter(all));
    std::ranges::transform(objects, std::back_inserter(left), plain_size);
  }
  std::vector<Run> runs;
  for (auto [rank, size] : of_ranks) {
    while (size != 0) {
      runs.push_back({next[rank], std::min(size, left[next[rank]])});
      size -= runs.back().size;
      left[next[rank]] -= runs.back().size;
      if (left[next[rank]] == 0) ++next[rank];
    }
  }
  return runs;
}

/// Joins what all the ranks encoded. The runs then count among `objects`.
Joined join_ranks(Group& group, const ShardPlan& plan, const Encoded& encoded,
                  const std::vector<ObjectRef>& own, std::vector<ObjectRef>& objects) {
  std::vector<Part> parts;
  std::vector<std::vector<ObjectRef>> by_rank;
  for (const Bytes& message :
       exchange_written(group, [&](WireWriter& out) { write_part(encoded, own, out); }))
    by_rank.push_back(
        read_part(WireReader(message), parts.emplace_back(Part{plan.ranges[parts.size()], {}})));
  Joined joined = join(plan.schema, plan.ties, parts);
  joined.runs = runs_of_objects(joined.runs, by_rank, objects);
  return joined;
}

}  // namespace

Digest joint_digest(Group& group, const ShardPlan& plan, const std::vector<uint64_t>& crcs) {
  std::vector<ObjectRef> none;
  return digest_of(plan.schema,
                   join_ranks(group, plan, {0, crcs, crcs, {}}, {}, none).encoded.new_crcs);
}

Job::Job(const StreamContext& context, Group& group, const ShardPlan& plan, const Label& label,
         const Encode& encode)
    : context_(context), rank_(plan.rank), parts_(context, label.sequence, label.starts_early) {
  const bool is_alone = plan.ranges.size() == 1;
  std::vector<ObjectRef> parts;
  draft_.emplace(context, label.step, [&](const Sink& sink) {
    const bool is_one_object = is_alone && !label.starts_early;
    if (is_one_object) write_header(sink);
    // A lone rank's segments wait here until there are enough for a part.
    Buffer<uint8_t> few;
    uint64_t room = is_alone ? Parts::kFirstBytes : 0;
    const Sink to_parts = [&](ByteView bytes) {
      room -= std::min<uint64_t>(room, bytes.size());
      if (room != 0) return few.append(bytes);
      parts_.append(std::exchange(few, {}));
      parts_.append(bytes);
    };
    Encoded encoded = encode(is_one_object ? sink : to_parts, edits_);
    const std::vector<ObjectRef>& own = parts_.finish();
    own_parts_ = own.size();
    Joined joined;
    if (is_alone) {
      joined = join(plan.schema, plan.ties, std::array{Part{plan.own(), std::move(encoded)}});
      if (!own.empty()) joined.runs = runs_of_objects(joined.runs, {own}, parts);
    } else {
      joined = join_ranks(group, plan, encoded, own, parts);
    }
    Index index =
        index_of(plan.schema, plan.ties, label.codec, std::move(joined.encoded), label.is_anchor);
    if (!parts.empty()) {
      write_splice(index, joined.runs, sink);
      return index;
    }
    if (!is_one_object) write_header(sink);
    sink(few);
    write_tail(index, sink);
    return index;
  });
  draft_->summary.sequence = label.sequence;
  for (const ObjectRef& part : parts) draft_->summary.bytes += part.size;
  draft_->parts = std::move(parts);
}

Version Job::version() const {
  return {draft_->summary.sequence, draft_->summary.digest, draft_->summary.step};
}

void Job::store_parts() {
  parts_.store();
  if (rank_ != 0) return;
  Store& store = context_.store();
  Backoff backoff(Seconds(0.002), Seconds(store.is_local() ? 0.02 : 0.25));
  for (const ObjectRef& part : std::span(draft_->parts).subspan(own_parts_)) {
    for (bool is_final = others_ended_; !is_stored(store, part); is_final = others_ended_) {
      if (is_final) {
        throw StoreError(concat("rank 0 does not see another rank's ", quote(part.key), " in ",
                                store.name(),
                                "; all ranks must share one store, and be able to write to it"));
      }
      pause_for(backoff.next());
    }
  }
}

}  // namespace weightpulse
