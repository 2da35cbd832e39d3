#include "stream/publish/committer.h"

#include "base/clock.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/format/key_names.h"
#include "stream/log/commit_log.h"
#include "stream/maintain/anchor_policy.h"
#include "stream/maintain/retention.h"

namespace weightpulse {
namespace {

// Stands for the cost of joining when no route works, and makes an anchor due.
constexpr uint64_t kUnreachable = uint64_t{1} << 52;

}  // namespace

Committer::Committer(const StreamContext& context, const PublisherOptions& options)
    : context_(context),
      codec_(options.codec),
      single_writer_(options.single_writer),
      id_(to_hex(random_bytes(8))),
      audit_(context),
      attacher_(context, options) {
  check_cast_target(options.cast.dtype);
  if (options.retention) check_retention(*options.retention);
  head_ = find_newest(context_);
  if (head_) check_can_write(context_, *head_);
  retention_ = resolve_retention(options.retention.value_or(Retention{kKeepAll}),
                                 head_ ? head_->retention : RetentionPolicy());
  if (!head_ && !options.stream.stream_id.empty()) throw_empty(context_);
  if (!single_writer_ && !refuses_second_create(context_.store())) {
    throw StoreError(
        concat(context_.store().name(),
               " ignores create-only writes, so two publishers could overwrite "
               "each other; if there is only one, set single_writer (--single-writer)"));
  }
}

void Committer::refresh() {
  const std::optional<Record> newest = find_newest(context_);
  if (head_ && (!newest || newest->stream != head_->stream ||
                newest->version.sequence < head_->version.sequence))
    throw_wiped(context_);
  if (newest && newest->writer != id_ && (!head_ || newest->hash != head_->hash))
    throw_beaten(context_, *newest);
  if (newest && (!head_ || newest->hash != head_->hash)) note_own_commit(*newest);
  head_ = newest;
}

void Committer::note_own_commit(const Record& record) {
  audit_.note_commit(record);
  if (record.has_late_anchor()) owed_anchor_ = OwedAnchor::kMissing;
  if (record.link.is_anchor()) note_anchor_stored();
}

/// A new trainer that gives the head's step other weights has resumed from before that step.
uint64_t Committer::epoch_of(const Published& step) const {
  if (!head_) return 0;
  const Version& last = head_->version;
  const bool is_redone =
      step.step == last.step && step.digest != last.digest && head_->writer != id_;
  return last.epoch + (step.step < last.step || is_redone ? 1 : 0);
}

/// Refreshes if the head has changed. Pruning frees old numbers, so a create-only write alone would
/// let a long-idle publisher win.
void Committer::check_unchanged() {
  const std::optional<Bytes> sealed =
      context_.store().get(key_names::kHead, {.length = key_names::kMaxRecordBytes});
  if ((sealed ? to_hex(sha256(*sealed)) : "") != (head_ ? head_->hash : "")) refresh();
}

void Committer::check_schema(const Schema& schema) const {
  try {
    if (head_) check_stream_schema(context_, *head_, schema);
  } catch (const SchemaMismatch& error) {
    throw SchemaMismatch(concat(error.what(), kAnchorAdvice));
  }
}

/// What a new worker downloads to reach `record`. Each record carries an estimate, so the history
/// is read only when the estimate calls for an anchor or the route is in doubt.
uint64_t Committer::join_bytes(const Record& record) {
  const uint64_t own = record.link.cost();
  maintenance_due_ = maintenance_due_ || (head_ && record.link.from == 0);
  if (!head_ || record.link.from == 0) return own;
  const uint64_t estimate = head_->join_bytes + own;
  if (owed_anchor_ == OwedAnchor::kComing) return estimate;
  const bool is_due = join_in_doubt_.exchange(false) || publisher_anchor_due(record, estimate);
  if (!is_due && !audit_.is_in_doubt()) return estimate;
  const std::optional<uint64_t> cost = audit_.measure(record);
  owed_anchor_ = cost ? OwedAnchor::kNone : OwedAnchor::kMissing;
  if (!cost) {
    context_.warn_once(NotFound(concat("new workers have no route to the versions of ",
                                       context_.store().name(), ", since something on it is lost")),
                       "storing an anchor");
  }
  maintenance_due_ =
      maintenance_due_ || is_due || publisher_anchor_due(record, cost.value_or(kUnreachable));
  return cost.value_or(kUnreachable);
}

const Record& Committer::commit(const Draft& draft,
                                const std::shared_ptr<const ModelDescription>& model) {
  check_unchanged();
  const uint64_t sequence = head_ ? head_->version.sequence + 1 : 1;
  if (sequence != draft.summary.sequence) {
    throw StoreError("an earlier commit that seemed to fail has landed after all; publish again");
  }
  Record record;
  record.stream = head_ ? head_->stream : to_hex(random_bytes(16));
  record.writer = id_;
  record.previous = head_ ? head_->hash : "";
  record.codec = codec_;
  record.link = draft.send(context_.store(), sequence - 1, sequence, sequence);
  attacher_.attach_to(record, draft, head_, model);
  record.retention = retention_;
  record.single_writer = single_writer_;
  record.dense_bytes = draft.summary.dense_bytes;
  record.version = {sequence, draft.summary.digest, draft.summary.step};
  record.version.metadata = draft.metadata;
  record.version.epoch = epoch_of(draft.summary);
  record.start_from = draft.start_from;
  record.join_bytes = join_bytes(record);
  record.version.time = wall_time();

  Bytes sealed;
  Record stored = commit_record(context_, record, sealed);
  if (stored.writer != id_) throw_beaten(context_, stored);
  if (stored.hash != to_hex(sha256(sealed))) {
    throw StoreError("an earlier commit that seemed to fail has landed after all; publish again");
  }
  note_own_commit(stored);
  ++commits_since_maintenance_;
  if (!draft.base) note_anchor(draft);
  context_.store().put(key_names::kHead, BlobView(sealed));
  return head_.emplace(std::move(stored));
}

Committer::Due Committer::due() const {
  const unsigned failures = std::min(maintenance_failures_.load(), 7U);
  const bool is_resting = failures > 1 && commits_since_maintenance_ < uint64_t{1}
                                                                           << (failures - 1);
  if (!maintenance_due_ || !head_ || is_resting) return Due::kNothing;
  return publisher_anchor_due(*head_, head_->join_bytes) ? Due::kAnchor : Due::kPrune;
}

void Committer::note_maintenance_started(bool has_anchor) {
  maintenance_due_ = false;
  commits_since_maintenance_ = 0;
  if (!has_anchor) return;
  if (owes_anchor()) owed_anchor_ = OwedAnchor::kComing;
  head_->join_bytes = anchor_bytes_ != 0 ? anchor_bytes_.load() : head_->dense_bytes;
  attacher_.doubt();
}

void Committer::note_maintenance_ended(bool succeeded) {
  maintenance_failures_ = succeeded ? 0 : maintenance_failures_ + 1;
  if (succeeded) return;
  doubt_join_cost();
  OwedAnchor coming = OwedAnchor::kComing;
  owed_anchor_.compare_exchange_strong(coming, OwedAnchor::kMissing);
}

}  // namespace weightpulse
