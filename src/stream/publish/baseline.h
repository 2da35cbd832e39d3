#pragma once

#include "patch/encode.h"
#include "stream/format/context.h"
#include "stream/format/record.h"
#include "stream/publish/shard_plan.h"

namespace weightpulse {

/// This rank's ranges of the version that the next patch starts from.
class Baseline {
 public:
  virtual ~Baseline() = default;

  const ShardPlan& plan() const { return *plan_; }
  const std::shared_ptr<const ShardPlan>& shared_plan() const { return plan_; }
  /// A flat tensor for each of `plan().own()`.
  virtual const Source& source() const = 0;

  /// Sets the baseline to the weights in `share`, for an anchor.
  virtual void take(const StreamContext& context, ShardPlan plan, const Share& share) = 0;
  /// Sets the baseline to `start`, which has all the tensors of `plan`.
  virtual void take_start(const StreamContext& context, ShardPlan plan, const Share& share,
                          std::shared_ptr<const Source> start) = 0;
  /// Sets the baseline to the version `head`, which has the tensors of `plan`. Collective. Throws
  /// an error that `is_bad_data` accepts if the stream cannot give that version back.
  virtual void resume(const StreamContext& context, Group& group, ShardPlan plan,
                      const Share& share, const Record& head) = 0;

  /// Whether the baseline lasts from step to step, and so needs each step's edits.
  virtual bool is_kept() const = 0;
  /// Moves on by one step. In a kept baseline, applying the same `edits` again undoes the step.
  virtual void advance(const StreamContext& context, Edits& edits) = 0;

  /// A frozen view of `source()`, for another thread to read while steps go on. Null unless the
  /// baseline is kept. `take` and `resume` wait until the view is released.
  virtual std::shared_ptr<const Source> freeze() { return nullptr; }
  /// Waits until the frozen view is released, if another step would make the view too large.
  virtual void bound_frozen() {}

 protected:
  void set_plan(ShardPlan plan) { plan_ = std::make_shared<ShardPlan>(std::move(plan)); }

 private:
  std::shared_ptr<const ShardPlan> plan_ = std::make_shared<ShardPlan>();
};

/// A baseline that is a copy in memory. `is_on_gpus` is as for a Snapshot.
std::unique_ptr<Baseline> snapshot_baseline(bool is_on_gpus);

}  // namespace weightpulse
