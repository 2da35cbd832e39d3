#include "stream/publish/committer.h"

#include "base/clock.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/format/key_names.h"
#include "stream/maintain/anchor_policy.h"
#include "stream/maintain/retention.h"
#include "stream/read/route_finder.h"

namespace weightpulse {
namespace {

// Stands for the cost of joining when no route works, and makes an anchor due.
constexpr uint64_t kUnreachable = uint64_t{1} << 52;

}  // namespace

Committer::Committer(const StreamContext& context, const PublisherOptions& options)
    : context_(context),
      codec_(options.codec),
      single_writer_(options.single_writer),
      id_(to_hex(random_bytes(8))) {
  check_cast_target(options.cast.dtype);
  if (options.retention) check_retention(*options.retention);
  if (!options.files.empty()) set_files({.side_files = read_side_files(options.files)});
  head_ = find_newest(context_);
  if (head_) check_can_write(context_, *head_);
  if (!head_ && !options.stream.stream_id.empty()) throw_empty(context_);
  if (!single_writer_ && !refuses_second_create(context_.store())) {
    throw StoreError(
        concat(context_.store().name(),
               " ignores create-only writes, so two publishers could overwrite "
               "each other; if there is only one, set single_writer (--single-writer)"));
  }
}

void Committer::throw_beaten(const Record& rival) const {
  throw Conflict(concat("another publisher committed version ", rival.version.sequence, " (step ",
                        rival.version.step, ") to ", context_.store().name(),
                        "; only one may publish to a stream, so stop one or use another URL"));
}

void Committer::refresh() {
  const std::optional<Record> newest = find_newest(context_);
  if (head_ && (!newest || newest->stream != head_->stream ||
                newest->version.sequence < head_->version.sequence)) {
    throw Conflict(concat(context_.store().name(),
                          " was wiped or replaced under this publisher; start a new one"));
  }
  if (newest && newest->writer != id_ && (!head_ || newest->hash != head_->hash))
    throw_beaten(*newest);
  head_ = newest;
}

/// Pruning frees old numbers, so a create-only write alone would let a long-idle publisher win.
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

/// Each record carries an estimate, so the history is read only when that passes the limit.
uint64_t Committer::join_bytes(const Record& record) {
  const uint64_t own = record.link.cost();
  upkeep_due_ = upkeep_due_ || (head_ && record.link.from == 0);
  if (!head_ || record.link.from == 0) return own;
  const uint64_t estimate = head_->join_bytes + own;
  if (!join_in_doubt_.exchange(false) && !publisher_anchor_due(record, estimate)) return estimate;
  upkeep_due_ = true;
  try {
    return RouteFinder(context_, *head_).plan(std::nullopt, head_->version).cost() + own;
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return kUnreachable;
  }
}

const Record& Committer::commit(const Draft& draft) {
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
  // An anchor shares nothing with earlier versions, so publishing one repairs any damage.
  const Record* shared = draft.base ? &*head_ : nullptr;
  record.tensors =
      attach(context_, draft.tensors,
             shared != nullptr ? std::optional(shared->tensors) : std::nullopt, sequence);
  record.files = head_ ? head_->files : std::nullopt;
  if (files_)
    record.files =
        attach(context_, *files_, shared != nullptr ? shared->files : std::nullopt, sequence);
  record.dense_bytes = draft.summary.dense_bytes;
  record.join_bytes = join_bytes(record);
  record.version = {sequence, draft.summary.digest, draft.summary.step, wall_time()};

  Bytes sealed;
  Record stored = commit_record(context_, record, sealed, single_writer_);
  if (stored.writer != id_) throw_beaten(stored);
  if (stored.hash != to_hex(sha256(sealed))) {
    throw StoreError("an earlier commit that seemed to fail has landed after all; publish again");
  }
  context_.store().put(key_names::kHead, BlobView(sealed));
  return head_.emplace(std::move(stored));
}

Committer::Due Committer::due() const {
  if (!upkeep_due_ || !head_) return Due::kNothing;
  return publisher_anchor_due(*head_, head_->join_bytes) ? Due::kAnchor : Due::kPrune;
}

void Committer::note_upkeep_started(const Draft* anchor) {
  upkeep_due_ = false;
  if (anchor != nullptr) head_->join_bytes = anchor->summary.bytes;
}

}  // namespace weightpulse
