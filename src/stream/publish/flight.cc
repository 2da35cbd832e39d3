#include "stream/publish/flight.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"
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

template <typename Future>
bool is_ready(const Future& future, bool wait) {
  while (future.wait_for(wait ? kInterruptPeriod : Seconds(0)) != std::future_status::ready) {
    if (!wait) return false;
    check_interrupt();
  }
  return true;
}

}  // namespace

Flight::Flight(const StreamContext& context, const Ranks& ranks, const ShardPlan& plan, Codec codec,
               const Source* before, const Source& after, int64_t step, uint64_t number)
    : context_(context), ranks_(ranks), number_(number), own_(context.keyring()) {
  const std::vector<Bytes> messages = together(ranks, [&](WireWriter& out) {
    const Encoded encoded =
        write_segments(before, after, no_ties(after.schema().size()), codec, context.execution(),
                       own_.sink(), before != nullptr ? &edits_ : nullptr);
    own_.finish();
    write_part(encoded, own_.ref(number), out);
  });
  std::vector<Part> parts;
  std::vector<ObjectRef> objects;
  std::vector<size_t> object_of;  // A rank with no changes stores nothing.
  for (const Bytes& message : messages) {
    object_of.push_back(objects.size());
    const ObjectRef object =
        read_part(WireReader(message), parts.emplace_back(Part{plan.ranges[parts.size()], {}}));
    if (object.size != 0) objects.push_back(object);
  }
  Joined joined = join(plan.schema, plan.ties, parts);
  for (Run& run : joined.runs) run.part = object_of[run.part];
  draft_ = std::make_shared<Draft>(context, step, [&](const Sink& sink) {
    Index index =
        index_of(plan.schema, plan.ties, codec, std::move(joined.encoded), before == nullptr);
    if (objects.empty()) {
      write_header(sink);
      write_tail(index, sink);
    } else {
      write_splice(index, joined.runs, sink);
    }
    return index;
  });
  for (const ObjectRef& object : objects) draft_->summary.bytes += object.size;
  draft_->parts = std::move(objects);
  draft_->await_parts = [this] { await_parts(); };
}

void Flight::abandon() {
  stopping_ = true;
  if (uploading_.valid()) uploading_.wait();
  if (landing_.valid()) landing_.wait();
}

std::future<void> Flight::launch(std::function<void()> task) {
  return std::async(std::launch::async, [this, task = std::move(task)] {
    const InterruptScope scope([this] {
      if (stopping_) throw Cancelled("the publisher was closed");
    });
    if (task) task();
  });
}

void Flight::start(std::function<void()> land) {
  uploading_ = launch([this] {
    if (own_.size() != 0) own_.send(context_.store(), number_);
  });
  landing_ = launch(std::move(land));
}

void Flight::await_parts() const {
  Backoff backoff(Seconds(0.002), Seconds(context_.store().is_local() ? 0.02 : 0.25));
  for (const ObjectRef& part : draft_->parts) {
    for (Uploads known = uploads_; !is_stored(context_.store(), part); known = uploads_) {
      if (known == Uploads::kFailed) throw StoreError("a rank could not upload its part");
      if (known == Uploads::kDone) {
        throw StoreError(concat("another rank stored ", quote(part.key),
                                ", but rank 0 does not see it in ", context_.store().name(),
                                "; all ranks must share one store"));
      }
      pause_for(backoff.next());
    }
  }
}

bool Flight::uploaded(bool wait) {
  try {
    const std::vector<Bytes> running = together(ranks_, [&](WireWriter& out) {
      if (is_ready(uploading_, wait)) {
        uploading_.get();
      } else {
        out.fixed(true);
      }
    });
    if (std::ranges::all_of(running, &Bytes::empty)) uploads_ = Uploads::kDone;
  } catch (...) {
    uploads_ = Uploads::kFailed;
    throw;
  }
  return uploads_ == Uploads::kDone;
}

void Flight::finish() {
  if (landing_.valid() && is_ready(landing_, true)) landing_.get();
}

}  // namespace weightpulse
