#pragma once

#include <map>
#include <set>

#include "checkpoint/files.h"
#include "placed/tiling.h"

namespace weightpulse {

/// What has been learnt about a model. Findings stay true after the model's memory has moved.
struct Findings {
  /// Tensors whose placements failed their proof after a complete load.
  std::set<std::string> rearranged;
  /// Tensors that the model was seen to keep in another order than their placements say.
  std::set<std::string> shuffled;
};

/// A model's weights over all its ranks, and how far their placements can be trusted. Every rank
/// makes the same calls, within Group::together, and gets the same answers, unless a comment says
/// "this rank".
class PlacedWeights {
 public:
  /// `group`, `findings` and any `started_from` must outlive this object. Throws SchemaMismatch.
  PlacedWeights(Group& group, const Schema& schema, Placements own, Findings& findings,
                const CheckpointFiles* started_from, Execution execution);

  const Schema& schema() const { return memory_->schema(); }
  const PlacedMemory& memory() const { return *memory_; }
  bool has_loader() const { return has_loader_; }
  /// The first tensor that makes every update a complete load, if there is one.
  const TensorInfo* first_rearranged() const;
  /// Whether changes may be written through the placements.
  bool is_proved() const;
  /// Marks placements as proved where `measured` agrees with `crcs`, or everywhere if `crcs` is
  /// null. Shuffled tensors stay unproved.
  void accept(const TensorCrcs& measured, const std::vector<uint64_t>* crcs);

  /// Reads all of the model, and returns each tensor's CRC.
  TensorCrcs measure() const;
  /// The CRCs that the tensors would have once `staged` is written. Empty if a rank passes null.
  std::optional<TensorCrcs> predict(const Staged* staged) const;
  /// The CRCs that the tensors had when `staged` was made, before any of its writes.
  TensorCrcs held_before(const Staged& staged) const;
  /// The tensors that have a placement or a copy, and that `found` shows not to match `crcs`.
  std::vector<size_t> differing(const TensorCrcs& found, const std::vector<uint64_t>& crcs) const;
  /// Names the result of `differing` for a message; empty if `tensors` is empty.
  std::string describe_differing(const std::vector<size_t>& tensors) const;
  /// Completes `measured`: tensors with no placement or copy get their CRC from `crcs`, or if that
  /// is null from the first checkpoint. Empty if any tensor's CRC is still unknown.
  std::vector<uint64_t> fill_in(const TensorCrcs& measured,
                                const std::vector<uint64_t>* crcs) const;
  /// Throws SchemaMismatch on this rank if `crcs` give different contents to the same memory.
  void check_ties(const std::vector<uint64_t>& crcs) const;
  /// After a complete load of the version with `crcs`, marks each placed tensor as proved or as
  /// rearranged. Throws if the loader skipped a tensor, or laid one out differently than at
  /// start-up.
  void judge_load(const TensorCrcs& before, const std::vector<uint64_t>& crcs);

  /// The tensors that a complete load needs on this rank, in natural order.
  std::vector<std::string> names_to_load() const;
  /// The transformed tensors that this rank uses. Each has a copy on the host, which is patched and
  /// proved as any placement is, and then handed to the loader.
  std::map<std::string, Bytes>& copies() { return copies_; }
  /// The tensors that some rank holds, and that the stream lacks.
  const std::set<std::string>& frozen() const { return frozen_; }
  Proof proof() const;

 private:
  bool is_held(size_t t) const {
    return uses_[t] == TensorUse::kPlaced || uses_[t] == TensorUse::kTransformed;
  }
  /// The index of `tensor` in the first checkpoint, if it is there with the same dtype and shape.
  std::optional<size_t> find_at_start(const TensorInfo& tensor) const;
  void settle_uses(const Schema& schema, const Tiling& tiling);
  void add_copies(const Schema& schema, std::vector<HeldBox>& parts);
  void survey();

  Group& group_;
  Findings& findings_;
  const CheckpointFiles* started_from_;
  Execution execution_;
  bool has_loader_;
  std::vector<TensorUse> uses_;
  std::vector<bool> is_used_here_;
  std::vector<bool> is_proved_;
  std::vector<std::pair<size_t, size_t>> tied_;
  std::set<std::string> frozen_;
  std::map<std::string, Bytes> copies_;
  std::unique_ptr<PlacedMemory> memory_;
};

}  // namespace weightpulse
