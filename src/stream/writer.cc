#include "stream/writer.h"

#include "base/clock.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/layout.h"
#include "stream/maintenance.h"
#include "stream/rebuilt.h"

namespace weightpulse {
namespace {

// Stands for the cost of joining when no route works, and makes an anchor due.
constexpr uint64_t kUnreachable = uint64_t{1} << 52;

}  // namespace

Writer::Writer(std::shared_ptr<Store> store, const PublisherOptions& options)
    : ledger_(std::move(store), options.stream),
      codec_(options.codec),
      retention_(options.retention),
      single_writer_(options.single_writer),
      id_(to_hex(random_bytes(8))) {
  check_cast_target(options.cast.dtype);
  if (retention_) check_retention(*retention_);
  if (!options.files.empty()) set_files({.side_files = read_side_files(options.files)});
  head_ = ledger_.newest();
  if (head_) ledger_.check_can_write(*head_);
  if (!head_ && !options.stream.stream_id.empty()) ledger_.throw_empty();
  if (!single_writer_ && !refuses_second_create(ledger_.store())) {
    throw StoreError(
        concat(ledger_.store().name(),
               " ignores create-only writes, so two publishers could overwrite "
               "each other; if there is only one, set single_writer (--single-writer)"));
  }
}

void Writer::throw_beaten(const Record& rival) const {
  throw Conflict(concat("another publisher committed version ", rival.version.sequence, " (step ",
                        rival.version.step, ") to ", ledger_.store().name(),
                        "; only one may publish to a stream, so stop one or use another URL"));
}

void Writer::refresh() {
  const std::optional<Record> newest = ledger_.newest();
  if (head_ && (!newest || newest->stream != head_->stream ||
                newest->version.sequence < head_->version.sequence)) {
    throw Conflict(concat(ledger_.store().name(),
                          " was wiped or replaced under this publisher; start a new one"));
  }
  if (newest && newest->writer != id_ && (!head_ || newest->hash != head_->hash))
    throw_beaten(*newest);
  head_ = newest;
}

/// Pruning frees old numbers, so a create-only write alone would let a long-idle publisher win.
void Writer::check_unchanged() {
  const std::optional<Bytes> sealed =
      ledger_.store().get(layout::kHead, {.length = layout::kMostRecordBytes});
  if ((sealed ? to_hex(sha256(*sealed)) : "") != (head_ ? head_->hash : "")) refresh();
}

void Writer::check_schema(const Schema& schema) const {
  try {
    if (head_) check_stream_schema(ledger_, *head_, schema);
  } catch (const SchemaMismatch& error) {
    throw SchemaMismatch(
        concat(error.what(), "; to change the stream's tensors, publish an anchor"));
  }
}

/// Each record carries an estimate, so the history is read only when that passes the limit.
uint64_t Writer::join_bytes(const Record& record) {
  const uint64_t own = record.edge.cost();
  upkeep_due_ = upkeep_due_ || (head_ && record.edge.from == 0);
  if (!head_ || record.edge.from == 0) return own;
  const uint64_t estimate = head_->join_bytes + own;
  if (!join_in_doubt_.exchange(false) && !publisher_anchor_due(record, estimate)) return estimate;
  upkeep_due_ = true;
  try {
    return Navigator(ledger_, *head_).plan(std::nullopt, head_->version).cost() + own;
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return kUnreachable;
  }
}

const Record& Writer::commit(const Draft& draft) {
  check_unchanged();
  if (draft.base && (!head_ || head_->version.digest != *draft.base)) {
    throw StoreError("an earlier commit that seemed to fail has landed after all; publish again");
  }
  Record record;
  const uint64_t sequence = head_ ? head_->version.sequence + 1 : 1;
  record.stream = head_ ? head_->stream : to_hex(random_bytes(16));
  record.writer = id_;
  record.previous = head_ ? head_->hash : "";
  record.codec = codec_;
  record.edge = draft.send(ledger_.store(), sequence - 1, sequence, sequence);
  // An anchor shares nothing with earlier versions, so publishing one mends any damage.
  const Record* shared = draft.base ? &*head_ : nullptr;
  record.tensors =
      attach(ledger_, draft.tensors,
             shared != nullptr ? std::optional(shared->tensors) : std::nullopt, sequence);
  record.files = head_ ? head_->files : std::nullopt;
  if (files_)
    record.files =
        attach(ledger_, *files_, shared != nullptr ? shared->files : std::nullopt, sequence);
  record.dense_bytes = draft.summary.dense_bytes;
  record.join_bytes = join_bytes(record);
  record.version = {sequence, draft.summary.digest, draft.summary.step, wall_time()};

  Bytes sealed;
  Record stored = ledger_.commit(record, sealed, single_writer_);
  if (stored.writer != id_) throw_beaten(stored);
  if (stored.hash != to_hex(sha256(sealed))) {
    throw StoreError("an earlier commit that seemed to fail has landed after all; publish again");
  }
  ledger_.store().put(layout::kHead, BlobView(sealed));
  return head_.emplace(std::move(stored));
}

void Writer::report_faults(const std::function<void()>& upkeep) {
  try {
    upkeep();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    doubt_join_cost();
    ledger_.warn(concat("an anchor or prune failed, and will be tried again: ", error.what()));
  }
}

bool Writer::anchor_due() const {
  return upkeep_due_ && head_ && publisher_anchor_due(*head_, head_->join_bytes);
}

std::function<void()> Writer::plan_upkeep(const Source& weights) {
  return plan_upkeep([&] {
    return std::make_shared<Draft>(ledger_, codec_, nullptr, weights, head_->version.step);
  });
}

std::function<void()> Writer::plan_upkeep(
    const std::function<std::shared_ptr<const Draft>()>& make_anchor) {
  const bool needs_anchor = anchor_due();
  if (!std::exchange(upkeep_due_, false) || !head_) return {};
  const Record head = *head_;
  std::shared_ptr<const Draft> anchor;
  report_faults([&] {
    if (!needs_anchor) return;
    auto draft = make_anchor();
    check_rebuilt(draft->summary.digest, head.version);
    // Counted at once, or every step during its upload would find another one due.
    head_->join_bytes = draft->summary.bytes;
    anchor = std::move(draft);
  });
  return [this, head, anchor] {
    report_faults([&] {
      const uint64_t sequence = head.version.sequence;
      if (anchor) add_shortcut(ledger_, head, anchor->send(ledger_.store(), 0, sequence, sequence));
      if (retention_) prune_stream(ledger_, head, *retention_, false);
    });
  };
}

}  // namespace weightpulse
