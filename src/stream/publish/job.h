#pragma once

#include <weightpulse/publisher.h>

#include <atomic>

#include "patch/join.h"
#include "stream/format/draft.h"
#include "stream/publish/parts.h"
#include "stream/publish/shard_plan.h"

namespace weightpulse {

/// One patch or anchor on its way to the store, as one rank has it.
///
/// Each of several ranks stores its segments as parts, and so does a lone one that starts early. A
/// part's name is known before it is stored, so the ranks exchange names and upload on their own
/// threads. Rank 0 watches the store for the parts, so no thread but the caller's ever takes part
/// in a collective.
class Job {
 public:
  /// Writes the segments of this rank's ranges, and lists their changes in any `edits`.
  using Encode = std::function<Encoded(const Sink& sink, Edits& edits)>;
  struct Label {
    uint64_t sequence;
    int64_t step;
    Codec codec;
    bool is_anchor;
    bool starts_early;  ///< A large one is stored while it is encoded.
  };

  /// Encodes, and joins the results of all ranks. A lone rank leaves `group` alone.
  Job(const StreamContext& context, Group& group, const ShardPlan& plan, const Label& label,
      const Encode& encode);

  const Draft& draft() const { return *draft_; }
  Version version() const;
  void set_metadata(std::string_view metadata) { draft_->metadata = metadata; }
  Edits& edits() { return edits_; }
  std::shared_ptr<const ModelDescription>& model() { return model_; }

  /// Stores this rank's parts. Rank 0 then waits until it sees the others'.
  void store_parts();
  /// Tells rank 0 that a part which it does not see by now will never come.
  void note_others_ended() { others_ended_ = true; }

 private:
  const StreamContext& context_;
  unsigned rank_;
  Parts parts_;
  size_t own_parts_ = 0;
  Edits edits_;
  std::shared_ptr<const ModelDescription> model_;
  std::optional<Draft> draft_;
  std::atomic<bool> others_ended_ = false;
};

/// The digest of the weights whose ranges on this rank have these CRCs. Collective.
Digest joint_digest(Group& group, const ShardPlan& plan, const std::vector<uint64_t>& crcs);

}  // namespace weightpulse
