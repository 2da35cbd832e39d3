#pragma once

#include <weightpulse/group.h>

#include "quantize/plan.h"

namespace weightpulse {

/// Turns a trainer's tensors into those of a quantised checkpoint. Each rank quantises its own
/// rows, and the result does not depend on how the tensors are sharded. One thread uses it at a
/// time. Calls throw as Planner's do, and so may reading their results.
class Quantizer {
 public:
  /// Takes a step's tensors a few at a time.
  class Step {
   public:
    explicit Step(Quantizer& quantizer) : quantizer_(quantizer) {}

    /// Returns what can be quantised so far, which borrows the memory that `given` borrows. Copies
    /// any tensor whose result depends on other ranks, or on tensors that have yet to come.
    Share add(Share given);
    /// Returns the rest, and all of `last`, of which nothing is copied. Collective.
    Share finish(Group& group, std::optional<Share> last = {});

   private:
    /// Plans `given` and what could not be planned before. `is_last` plans everything.
    std::vector<TensorPlan> plan(std::optional<Share> given, bool is_last);
    bool is_ready(const TensorPlan& plan) const;
    void choose_global_scales(std::vector<TensorPlan>& plans) const;

    Quantizer& quantizer_;
    std::vector<Input> unplanned_;
    std::vector<TensorPlan> waiting_;
    /// The F32 bits of the largest magnitude seen in each matrix that has a global scale.
    std::map<std::string, uint32_t> largest_;
    std::set<std::string> seen_whole_;  ///< Those of `largest_` whose rows are all on this rank.
  };

  /// `model` may be null.
  Quantizer(const Recipe& recipe, const Cast& cast, std::shared_ptr<const ModelDescription> model,
            Execution execution);

  /// Quantises a whole step. Collective.
  Share quantize(Share given, Group& group) { return Step(*this).finish(group, std::move(given)); }
  /// Quantises a lone trainer's step.
  Share quantize(Share given);
  /// As Planner::check_step.
  void check_step(const Schema& published) const { planner_.check_step(published); }

 private:
  /// The matrices that an engine fuses must have one global scale. These are the matrices of one
  /// block that have the same in the rollout checkpoint.
  const std::vector<std::string>& sharing_global_scale(const std::string& matrix) const;

  Recipe recipe_;
  Planner planner_;
  Execution execution_;
  std::map<std::pair<std::string, float>, std::vector<std::string>> by_global_scale_;
};

}  // namespace weightpulse
