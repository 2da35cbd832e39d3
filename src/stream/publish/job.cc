#include "stream/publish/job.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/text.h"
#include "group/collectives.h"
#include "stream/format/splice.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

Bytes write_manifest(const Encoded& encoded, const std::vector<ObjectRef>& objects) {
  Buffer<uint8_t> manifest;
  WireWriter out(manifest);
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
  return {manifest.begin(), manifest.end()};
}

std::vector<ObjectRef> read_manifest(WireReader in, Part& part) {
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

/// Lists the objects of all ranks in `all`, and turns runs of ranks into runs that index `all`.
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

/// Joins what all the ranks encoded. The runs of the result index `objects`.
Joined join_ranks(const ShardPlan& plan, const std::vector<Bytes>& manifests,
                  std::vector<ObjectRef>& objects) {
  std::vector<Part> parts;
  std::vector<std::vector<ObjectRef>> by_rank;
  by_rank.reserve(manifests.size());
  for (const Bytes& manifest : manifests) {
    Part& part = parts.emplace_back(Part{plan.ranges[parts.size()], {}});
    by_rank.push_back(read_manifest(WireReader(manifest), part));
  }
  Joined joined = join(plan.schema, plan.ties, parts);
  joined.runs = runs_of_objects(joined.runs, by_rank, objects);
  return joined;
}

}  // namespace

Job::Outcome joint_outcome(Group& group, const ShardPlan& plan, const Encoded& own) {
  std::vector<ObjectRef> none;
  const Encoded all = join_ranks(plan, group.exchange(write_manifest(own, {})), none).encoded;
  return {digest_of(plan.schema, all.old_crcs), digest_of(plan.schema, all.new_crcs), all.changed};
}

Digest joint_digest(Group& group, const ShardPlan& plan, const std::vector<uint64_t>& crcs) {
  return joint_outcome(group, plan, {0, crcs, crcs, {}}).target;
}

Job::Job(const StreamContext& context, Group& group, std::shared_ptr<const ShardPlan> plan,
         const Label& label, const Encode& encode)
    : context_(context),
      plan_(std::move(plan)),
      label_(label),
      parts_(context, label.sequence, label.starts_early) {
  if (is_alone()) {
    draft_alone(encode);
  } else {
    draft_joined(group.exchange(encode_parts(encode)));
  }
  summary_ = draft_->summary;
  base_ = draft_->base;
}

Job::Job(const StreamContext& context, Group& group, std::shared_ptr<const ShardPlan> plan,
         const Label& label, const Outcome& outcome, Encode encode)
    : context_(context),
      plan_(std::move(plan)),
      label_(label),
      parts_(context, label.sequence, label.starts_early) {
  PendingSize::Look look;
  if (!is_alone()) mailbox_.emplace(group, label.sequence);
  if (plan_->rank != 0) {
    look = [store = context.store().inner(), mailbox = *mailbox_]() -> std::optional<uint64_t> {
      const std::optional<Bytes> message = mailbox.look(*store, 0);
      return message ? std::optional(WireReader(*message).varint()) : std::nullopt;
    };
  }
  size_ = std::make_shared<PendingSize>(std::move(look));
  const uint64_t elements = untied_elements(plan_->schema, plan_->ties);
  summary_ = {.sequence = label.sequence,
              .step = label.step,
              .digest = outcome.target,
              .is_anchor = label.is_anchor,
              .bytes = ByteCount(size_),
              .dense_bytes = untied_bytes(plan_->schema, plan_->ties),
              .changed = label.is_anchor ? elements : outcome.changed,
              .elements = elements};
  if (!label.is_anchor) base_ = outcome.base;
  // If either task fails, no size is coming.
  const auto guarded = [size = size_](std::function<void()> work) {
    return [size, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        size->note_ended();
        throw;
      }
    };
  };
  coder_.emplace(guarded([this, encode = std::move(encode)] {
    if (is_alone()) return draft_alone(encode);
    manifest_ = encode_parts(encode);
    size_->note_coded();
  }));
  if (mailbox_) mailer_.emplace(guarded([this] { exchange_by_mail(); }));
}

Job::~Job() {
  mailer_.reset();
  coder_.reset();
  if (size_) size_->note_ended();
}

/// A small patch is one object. A large patch that starts early is several parts and a splice.
void Job::draft_alone(const Encode& encode) {
  std::vector<ObjectRef> parts;
  draft_.emplace(context_, label_.step, [&](const Sink& sink) {
    if (!label_.starts_early) write_header(sink);
    // The segments wait here until there are enough for a part.
    Buffer<uint8_t> few;
    uint64_t room = Parts::kFirstBytes;
    const Sink to_parts([&, parts_sink = parts_.sink()](ByteView bytes) -> Sink::Copy {
      if (room == 0) return parts_sink.place(bytes);
      few.append(bytes);
      room -= std::min<uint64_t>(room, bytes.size());
      return parts_sink.place(room == 0 ? ByteView(few) : ByteView());
    });
    Encoded encoded = encode(label_.starts_early ? to_parts : sink, edits_);
    const std::vector<ObjectRef>& own = parts_.finish();
    own_parts_ = own.size();
    Joined joined =
        join(plan_->schema, plan_->ties, std::array{Part{plan_->own(), std::move(encoded)}});
    Index index = index_of(plan_->schema, plan_->ties, label_.codec, std::move(joined.encoded),
                           label_.is_anchor);
    if (!own.empty()) {
      write_splice(index, runs_of_objects(joined.runs, {own}, parts), sink);
      return index;
    }
    if (label_.starts_early) write_header(sink);
    sink(few);
    write_tail(index, sink);
    return index;
  });
  finish_draft(std::move(parts));
}

/// Returns this rank's manifest.
Bytes Job::encode_parts(const Encode& encode) {
  const Encoded encoded = encode(parts_.sink(), edits_);
  const std::vector<ObjectRef>& own = parts_.finish();
  own_parts_ = own.size();
  return write_manifest(encoded, own);
}

void Job::draft_joined(const std::vector<Bytes>& manifests) {
  std::vector<ObjectRef> parts;
  draft_.emplace(context_, label_.step, [&](const Sink& sink) {
    Joined joined = join_ranks(*plan_, manifests, parts);
    Index index = index_of(plan_->schema, plan_->ties, label_.codec, std::move(joined.encoded),
                           label_.is_anchor);
    if (parts.empty()) {
      write_header(sink);
      write_tail(index, sink);
    } else {
      write_splice(index, joined.runs, sink);
    }
    return index;
  });
  finish_draft(std::move(parts));
}

void Job::finish_draft(std::vector<ObjectRef> parts) {
  uint64_t bytes = draft_->upload.size();
  for (const ObjectRef& part : parts) bytes += part.size;
  draft_->summary.sequence = label_.sequence;
  draft_->summary.bytes = bytes;
  draft_->parts = std::move(parts);
  if (!is_deferred()) return;
  check_rebuilt(draft_->summary.digest, version());
  size_->set(bytes);
}

/// Every other rank posts its manifest. Rank 0 joins the manifests, and posts the patch's size.
void Job::exchange_by_mail() {
  coder_->await();
  Store& store = context_.store();
  if (plan_->rank != 0) return mailbox_->post(store, plan_->rank, manifest_);
  std::vector<Bytes> manifests(plan_->ranges.size());
  manifests.front() = std::move(manifest_);
  parallel_for(manifests.size() - 1, context_.store().connections_for(manifests.size() - 1),
               [&](size_t i, unsigned /*thread*/) {
                 std::optional<Bytes> found;
                 await_in_store(concat("what rank ", i + 1, " has coded"),
                                [&] { return (found = mailbox_->look(store, i + 1)).has_value(); });
                 manifests[i + 1] = std::move(*found);
               });
  draft_joined(manifests);
  Buffer<uint8_t> size;
  WireWriter(size).varint(draft_->summary.bytes);
  mailbox_->post(store, 0, size);
}

void Job::await_in_store(const std::string& what, const std::function<bool()>& is_there) const {
  const Store& store = context_.store();
  Backoff backoff(Seconds(0.002), Seconds(store.is_local() ? 0.02 : 0.25));
  for (bool is_final = others_ended_; !is_there(); is_final = others_ended_) {
    if (is_final) {
      throw StoreError(concat("rank 0 does not see ", what, " in ", store.name(),
                              "; all ranks must share one store, and be able to write to it"));
    }
    pause_for(backoff.next());
  }
}

void Job::await_edits() {
  if (coder_ && !label_.is_anchor) coder_->await();
}

void Job::store_parts() {
  if (coder_) coder_->await();
  parts_.store();
  if (mailer_) mailer_->await();
  if (plan_->rank != 0) return;
  draft_->metadata = metadata_;
  draft_->start_from = start_from_;
  for (const ObjectRef& part : std::span(draft_->parts).subspan(own_parts_)) {
    await_in_store(concat("another rank's ", quote(part.key)),
                   [&] { return is_stored(context_.store(), part); });
  }
}

}  // namespace weightpulse
