#include "stream/publish/job.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/text.h"
#include "group/collectives.h"
#include "stream/format/splice.h"

namespace weightpulse {
namespace {

void write_part(const Encoded& encoded, const ObjectRef& object, WireWriter& out) {
  out.sized(as_bytes(object.key));
  out.varint(object.size);
  out.sized(object.salt);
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

ObjectRef read_part(WireReader in, Part& part) {
  ObjectRef object = {std::string(as_text(in.sized())), in.varint()};
  std::ranges::copy(in.sized(), std::back_inserter(object.salt));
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
  return object;
}

/// Joins what all the ranks encoded. The runs then count among `objects`, which leaves out the
/// ranks that have nothing to store.
Joined join_ranks(Group& group, const ShardPlan& plan, const Encoded& encoded, const ObjectRef& own,
                  std::vector<ObjectRef>& objects) {
  std::vector<Part> parts;
  std::vector<size_t> object_of;
  for (const Bytes& message :
       exchange_written(group, [&](WireWriter& out) { write_part(encoded, own, out); })) {
    object_of.push_back(objects.size());
    const ObjectRef object =
        read_part(WireReader(message), parts.emplace_back(Part{plan.ranges[parts.size()], {}}));
    if (object.size != 0) objects.push_back(object);
  }
  Joined joined = join(plan.schema, plan.ties, parts);
  for (Run& run : joined.runs) run.part = object_of[run.part];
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
    : context_(context), rank_(plan.rank), part_(context) {
  std::vector<ObjectRef> parts;
  draft_.emplace(context, label.step, [&](const Sink& sink) {
    Joined joined;
    if (plan.ranges.size() == 1) {
      write_header(sink);
      joined = join(plan.schema, plan.ties, std::array{Part{plan.own(), encode(sink, edits_)}});
    } else {
      const Encoded encoded = encode(part_.sink(), edits_);
      part_.finish();
      joined = join_ranks(group, plan, encoded, part_.ref(label.sequence), parts);
      if (parts.empty()) write_header(sink);
    }
    Index index =
        index_of(plan.schema, plan.ties, label.codec, std::move(joined.encoded), label.is_anchor);
    if (parts.empty()) {
      write_tail(index, sink);
    } else {
      write_splice(index, joined.runs, sink);
    }
    return index;
  });
  draft_->summary.sequence = label.sequence;
  for (const ObjectRef& part : parts) draft_->summary.bytes += part.size;
  draft_->parts = std::move(parts);
}

Version Job::version() const {
  return {draft_->summary.sequence, draft_->summary.digest, draft_->summary.step};
}

void Job::store_parts() const {
  Store& store = context_.store();
  if (part_.size() != 0) part_.send(store, draft_->summary.sequence);
  if (rank_ != 0) return;
  Backoff backoff(Seconds(0.002), Seconds(store.is_local() ? 0.02 : 0.25));
  for (const ObjectRef& part : draft_->parts) {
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
