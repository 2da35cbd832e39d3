#pragma once

#include <map>
#include <set>

#include "checkpoint/files.h"
#include "placed/tiling.h"

namespace weightpulse {

/// What has been learnt of a model, which still holds once its memory has moved.
struct Findings {
  /// Tensors whose placements failed their proof after a complete load.
  std::set<std::string> rearranged;
  /// Tensors that the model was seen to keep in another order than their placements say.
  std::set<std::string> shuffled;
};

/// A model's weights over all its ranks, and how far their placements can be trusted. Every rank
/// makes the same calls, within Group::together, and gets the same answers unless they say "here".
class PlacedWeights {
 public:
  /// `group`, `findings` and any `started_from` must outlive it. Throws SchemaMismatch.
  PlacedWeights(Group& group, const Schema& schema, Placements own, Findings& findings,
                const CheckpointFiles* started_from, Execution execution);

  const Schema& schema() const { return memory_->schema(); }
  const PlacedMemory& memory() const { return *memory_; }
  bool has_loader() const { return has_loader_; }
  /// The first tensor that makes every update a complete load, if there is one.
  const TensorInfo* first_rearranged() const;
  /// Whether changes may be written through the placements.
  bool is_proved() const;
  /// Takes the placements as proved where `measured` agrees with `crcs`; all, with no `crcs`.
  void accept(const TensorCrcs& measured, const std::vector<uint64_t>* crcs);

  /// Reads all of the model.
  TensorCrcs measure() const;
  /// The CRCs that `staged` leads to. Empty if a rank passes null.
  std::optional<TensorCrcs> predict(const Staged* staged) const;
  /// Those that it starts from.
  TensorCrcs held_before(const Staged& staged) const;
  /// The tensors that have a placement or a copy, and that `found` shows not to match `crcs`.
  std::vector<size_t> differing(const TensorCrcs& found, const std::vector<uint64_t>& crcs) const;
  /// Names such tensors for a message; empty if there are none.
  std::string describe_differing(const std::vector<size_t>& tensors) const;
  /// `measured`, with the unused tensors from any `crcs`, or else from the first checkpoint. Empty
  /// if one is still unknown.
  std::vector<uint64_t> fill_in(const TensorCrcs& measured,
                                const std::vector<uint64_t>* crcs) const;
  /// Throws SchemaMismatch, here, if `crcs` give different contents to the same memory.
  void check_ties(const std::vector<uint64_t>& crcs) const;
  /// Sorts the tensors by what a complete load of `crcs` did to them. Throws if it went wrong.
  void judge_load(const TensorCrcs& before, const std::vector<uint64_t>& crcs);

  /// What a complete load takes here, in natural order.
  std::vector<std::string> names_to_load() const;
  /// The transformed tensors that are used here. Each has a copy on the host, which is patched and
  /// proved as any placement is, and then handed to the loader.
  std::map<std::string, Bytes>& copies() { return copies_; }
  Proof proof() const;

 private:
  bool is_held(size_t t) const {
    return uses_[t] == TensorUse::kPlaced || uses_[t] == TensorUse::kTransformed;
  }
  /// Its number in the first checkpoint, if that has it with the same dtype and shape.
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
  std::map<std::string, Bytes> copies_;
  std::unique_ptr<PlacedMemory> memory_;
};

}  // namespace weightpulse
