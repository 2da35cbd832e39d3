#pragma once

#include <weightpulse/publisher.h>

#include <atomic>

#include "stream/publish/attacher.h"
#include "stream/publish/join_audit.h"

namespace weightpulse {

inline constexpr std::string_view kAnchorAdvice =
    "; to change the stream's tensors, publish an anchor";

/// Rank 0's side of a writer: it turns drafts into commit records. One thread uses it at a time.
class Committer {
 public:
  /// The maintenance that a commit calls for. An anchor is followed by a prune.
  enum class Due : uint8_t { kNothing, kPrune, kAnchor };

  /// Finds the newest version, and checks that the store honours create-only writes.
  Committer(const StreamContext& context, const PublisherOptions& options);

  const std::optional<Record>& head() const { return head_; }
  const std::string& id() const { return id_; }
  Attacher& attacher() { return attacher_; }

  /// Finds out what a failed commit really did. Throws Conflict if somebody else has committed.
  void refresh();
  /// Throws SchemaMismatch unless a patch can lead from the head to these tensors.
  void check_schema(const Schema& schema) const;
  /// After any failure, call `refresh` before anything else.
  const Record& commit(const Draft& draft,
                       const std::shared_ptr<const ModelDescription>& model = {});

  Due due() const;
  /// With `has_anchor`, counts the head's anchor as stored already, at the size of the last noted
  /// anchor. Otherwise every step during the anchor's upload would find another anchor due.
  void note_maintenance_started(bool has_anchor);
  /// Remembers the anchor's size. Any thread may call this.
  void note_anchor(const Draft& anchor) { anchor_bytes_ = anchor.summary.bytes; }
  /// Makes the next commit work out the real cost of joining, in case an anchor never landed. Any
  /// thread may call this.
  void doubt_join_cost() { join_in_doubt_ = true; }
  /// Whether new workers have no route to the head until this writer stores an anchor.
  bool owes_anchor() const { return owed_anchor_ != OwedAnchor::kNone; }
  /// Any thread may call this.
  void note_anchor_stored() { owed_anchor_ = OwedAnchor::kNone; }
  /// Maintenance that keeps failing is tried less and less often. Any thread may call this.
  void note_maintenance_ended(bool succeeded);

 private:
  enum class OwedAnchor : uint8_t { kNone, kMissing, kComing };

  void note_own_commit(const Record& record);
  uint64_t epoch_of(const Published& step) const;
  void check_unchanged();
  uint64_t join_bytes(const Record& record);

  const StreamContext& context_;
  Codec codec_;
  bool single_writer_;
  RetentionPolicy retention_;
  std::string id_;
  JoinAudit audit_;
  Attacher attacher_;
  std::optional<Record> head_;
  bool maintenance_due_ = false;
  std::atomic<uint64_t> anchor_bytes_ = 0;
  std::atomic<unsigned> maintenance_failures_ = 0;
  uint64_t commits_since_maintenance_ = 0;
  std::atomic<bool> join_in_doubt_ = false;
  std::atomic<OwedAnchor> owed_anchor_ = OwedAnchor::kNone;
};

}  // namespace weightpulse
