#pragma once

#include <map>
#include <set>

#include "checkpoint/files.h"
#include "placed/shadows.h"

namespace weightpulse {

/// What has been learnt about a model. Findings stay true after the model's memory has moved.
struct Findings {
  /// Tensors that failed their proof after a complete load, and the use that each needs instead.
  std::map<std::string, TensorUse> least_uses;
  /// Tensors that the model was seen to keep in another order than their placements say.
  std::set<std::string> shuffled;
};

/// A model's weights over all its ranks, and how far their placements can be trusted. Every rank
/// makes the same calls, within Group::together, and gets the same answers, unless a comment says
/// "this rank".
class PlacedWeights {
 public:
  /// Has `model` place the tensors. `group`, `model`, `findings` and any `started_from` must
  /// outlive this object. Throws SchemaMismatch, and UnsupportedFormat for a layer that the model
  /// does not build as it did at its start.
  PlacedWeights(Group& group, const Schema& schema, PlacedModel& model, Findings& findings,
                const CheckpointFiles* started_from, bool has_host_copy, Execution execution);

  const Schema& schema() const { return memory_->schema(); }
  const PlacedMemory& memory() const { return *memory_; }
  ShadowLayers& shadows() { return *shadows_; }
  bool has_loader() const { return has_loader_; }
  /// The first tensor that an update needs whole, and that is not among the `copies`.
  const TensorInfo* first_needed_whole() const;
  /// The first tensor that makes every update a complete load, if there is one.
  const TensorInfo* first_rearranged() const;
  /// Whether changes may be written through the placements.
  bool is_proved() const;
  /// Marks placements as proved where `measured` agrees with `crcs`, or everywhere if `crcs` is
  /// null. Shuffled tensors stay unproved.
  void accept(const TensorCrcs& measured, const std::vector<uint64_t>* crcs);

  /// Reads all of the model, and returns each tensor's CRC.
  TensorCrcs measure();
  /// Whether `staged` would give `crcs` to the placements and copies. False if a rank passes null.
  bool leads_to(const Staged* staged, const std::vector<uint64_t>& crcs) const;
  /// The CRCs that the tensors had when `staged` was made, and when the shadow layers were read.
  TensorCrcs held_before(const Staged& staged) const;
  /// The tensors that can be measured, and that `found` shows not to match `crcs`.
  std::vector<size_t> differing(const TensorCrcs& found, const std::vector<uint64_t>& crcs) const;
  /// Names the result of `differing` for a message; empty if `tensors` is empty.
  std::string describe_differing(const std::vector<size_t>& tensors) const;
  /// Completes `measured`: tensors that cannot be measured get their CRC from `crcs`, or if that
  /// is null from the first checkpoint. Empty if any tensor's CRC is still unknown.
  std::vector<uint64_t> fill_in(const TensorCrcs& measured,
                                const std::vector<uint64_t>* crcs) const;
  /// Throws SchemaMismatch on this rank if `crcs` give different contents to the same memory.
  void check_ties(const std::vector<uint64_t>& crcs) const;
  /// Proves the model after a complete load of the version with `crcs`. Returns false if that gave
  /// new findings, so that the tensors must be placed again. Throws if the loader skipped a tensor,
  /// or laid one out differently than at start-up.
  bool judge_load(const TensorCrcs& before, const std::vector<uint64_t>& crcs);

  /// The tensors that a complete load needs on this rank, in natural order. If `is_wanted` is set,
  /// it chooses among them.
  std::vector<std::string> names_to_load(bool (*is_wanted)(TensorUse) = nullptr) const;
  /// This rank's shadowed and transformed tensors, if they are so few that they need no host copy.
  /// Each is patched and proved as any placement is.
  std::map<std::string, Bytes>& copies() { return copies_; }
  /// The tensors that some rank holds, and that the stream lacks.
  const std::set<std::string>& frozen() const { return frozen_; }
  Proof proof() const;

 private:
  bool is_rebuilt(size_t t) const {
    return uses_[t] == TensorUse::kShadowed || uses_[t] == TensorUse::kTransformed;
  }
  bool has_boxes(size_t t) const {
    return uses_[t] == TensorUse::kPlaced || (has_copies_ && is_rebuilt(t));
  }
  bool is_held(size_t t) const { return has_boxes(t) || uses_[t] == TensorUse::kShadowed; }
  /// The index of `tensor` in the first checkpoint, if it is there with the same dtype and shape.
  std::optional<size_t> find_at_start(const TensorInfo& tensor) const;
  void settle_uses(const Schema& schema, const Tiling& tiling);
  /// Gives all tensors of a layer the same use, on all ranks.
  void even_out_layers(const Tiling& tiling);
  void add_copies(const Schema& schema, std::vector<HeldBox>& parts);
  void survey();
  void survey_shadows(bool was_updated);

  Group& group_;
  Findings& findings_;
  const CheckpointFiles* started_from_;
  Execution execution_;
  bool has_loader_ = false;
  bool has_copies_ = false;
  std::vector<TensorUse> uses_;
  std::vector<bool> is_used_here_;
  std::vector<bool> is_proved_;
  std::vector<std::pair<size_t, size_t>> tied_;
  std::set<std::string> frozen_;
  std::map<std::string, Bytes> copies_;
  std::unique_ptr<PlacedMemory> memory_;
  std::unique_ptr<ShadowLayers> shadows_;
};

}  // namespace weightpulse
