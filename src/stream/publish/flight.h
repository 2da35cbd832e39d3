#pragma once

#include <future>

#include "patch/join.h"
#include "stream/format/draft.h"
#include "stream/publish/collective.h"
#include "stream/publish/shard_plan.h"

namespace weightpulse {

/// One patch or anchor of a sharded trainer, on its way to the store.
///
/// An object's name is known before it is stored, so the ranks exchange names first and then
/// upload on their own threads. Rank 0 watches the store for the parts, and no thread but the
/// caller's ever takes part in a collective.
class Flight {
 public:
  /// Collective: encodes this rank's ranges, and joins the results. It belongs to version `number`.
  Flight(const StreamContext& context, const Ranks& ranks, const ShardPlan& plan, Codec codec,
         const Source* before, const Source& after, int64_t step, uint64_t number);
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;
  ~Flight() { abandon(); }

  const std::shared_ptr<Draft>& draft() const { return draft_; }
  Edits& edits() { return edits_; }

  /// Starts this rank's upload, and beside it `land`, which is rank 0's task of sending the draft.
  void start(std::function<void()> land);
  /// Collective: whether all uploads have ended. With `wait` they have. Throws if any has failed.
  bool uploaded(bool wait);
  /// Waits for `land`, and throws what it threw.
  void finish();
  /// Stops both tasks, and waits until they have.
  void abandon();

 private:
  enum class Uploads { kRunning, kDone, kFailed };
  std::future<void> launch(std::function<void()> task);
  void await_parts() const;

  const StreamContext& context_;
  const Ranks& ranks_;
  uint64_t number_;
  Upload own_;
  Edits edits_;
  std::shared_ptr<Draft> draft_;
  std::atomic<Uploads> uploads_ = Uploads::kRunning;
  std::atomic<bool> stopping_ = false;
  std::shared_future<void> uploading_;
  std::future<void> landing_;
};

}  // namespace weightpulse
