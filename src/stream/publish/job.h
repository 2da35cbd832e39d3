#pragma once

#include <weightpulse/internal/access.h>

#include <atomic>

#include "patch/join.h"
#include "stream/format/draft.h"
#include "stream/publish/mailbox.h"
#include "stream/publish/parts.h"
#include "stream/publish/pending_size.h"
#include "stream/publish/shard_plan.h"

namespace weightpulse {

/// One rank's share of a patch or anchor on its way to the store.
///
/// With several ranks, each stores its segments as parts, and so does a lone rank that starts
/// early. Rank 0 needs the other ranks' *manifests*, which name their parts and segments, and then
/// watches the store for those parts. So only the caller's thread ever takes part in a collective.
class Job {
 public:
  /// Writes the segments of this rank's ranges, and lists their changes in `edits` if asked to.
  using Encode = std::function<Encoded(const Sink& sink, Edits& edits)>;
  struct Label {
    uint64_t sequence;
    int64_t step;
    Codec codec;
    bool is_anchor;
    bool starts_early;  ///< Whether a large patch is uploaded while it is still being encoded.
  };
  /// What all the ranks together have found, before any coding.
  struct Outcome {
    Digest base;  ///< Meaningless for an anchor.
    Digest target;
    uint64_t changed = 0;
  };

  /// Encodes, and exchanges the manifests. A lone rank never uses `group`, in either constructor.
  Job(const StreamContext& context, Group& group, std::shared_ptr<const ShardPlan> plan,
      const Label& label, const Encode& encode);
  /// A *deferred* job encodes on a thread of its own, and the manifests go through the store.
  Job(const StreamContext& context, Group& group, std::shared_ptr<const ShardPlan> plan,
      const Label& label, const Outcome& outcome, Encode encode);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  bool is_deferred() const { return size_ != nullptr; }
  const Published& summary() const { return summary_; }
  /// Empty for an anchor.
  const std::optional<Digest>& base() const { return base_; }
  Version version() const { return {summary_.sequence, summary_.digest, summary_.step}; }
  std::string& metadata() { return metadata_; }
  std::string& start_from() { return start_from_; }
  /// The anchor that is to be stored once this job, a stream's first, is committed.
  std::shared_ptr<Job>& late_anchor() { return late_anchor_; }
  std::shared_ptr<const ModelDescription>& model() { return model_; }

  /// Returns once `edits` is complete, and the patch needs the snapshot no more.
  void await_edits();
  Edits& edits() { return edits_; }

  /// Stores this rank's parts. Rank 0 then waits until the other ranks' parts are in the store,
  /// after which its `draft` is ready.
  void store_parts();
  const Draft& draft() const { return *draft_; }
  /// Call after `store_parts` on a job that ends before rank 0's has, so its size may still come.
  void leave_size_to_rank_0() { size_.reset(); }
  /// Tells rank 0 that the other ranks have finished, so a part still missing will never come.
  void note_others_ended() { others_ended_ = true; }

 private:
  bool is_alone() const { return plan_->ranges.size() == 1; }
  void draft_alone(const Encode& encode);
  Bytes encode_parts(const Encode& encode);
  void draft_joined(const std::vector<Bytes>& manifests);
  void finish_draft(std::vector<ObjectRef> parts);
  void exchange_by_mail();
  void await_in_store(const std::string& what, const std::function<bool()>& is_there) const;

  const StreamContext& context_;
  const std::shared_ptr<const ShardPlan> plan_;
  const Label label_;
  Parts parts_;
  size_t own_parts_ = 0;
  Edits edits_;
  Published summary_;
  std::optional<Digest> base_;
  std::string metadata_;
  std::string start_from_;
  std::shared_ptr<Job> late_anchor_;
  std::shared_ptr<const ModelDescription> model_;
  std::optional<Draft> draft_;
  std::atomic<bool> others_ended_ = false;

  // The members below are for a deferred job.
  std::shared_ptr<PendingSize> size_;
  std::optional<Mailbox> mailbox_;
  Bytes manifest_;
  std::optional<Task> coder_;
  std::optional<Task> mailer_;
};

/// What the CRCs and counts of every rank's ranges add up to. Collective.
Job::Outcome joint_outcome(Group& group, const ShardPlan& plan, const Encoded& own);
/// The digest of the weights whose ranges on this rank have these CRCs. Collective.
Digest joint_digest(Group& group, const ShardPlan& plan, const std::vector<uint64_t>& crcs);

}  // namespace weightpulse
