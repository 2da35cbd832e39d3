#pragma once

#include "placed/weights.h"
#include "stream/read/reader.h"
#include "stream/subscribe/engine_load.h"
#include "stream/subscribe/scratch_folder.h"

namespace weightpulse {

/// What a PlacedSubscriber keeps from one fetch to the next.
struct PlacedState {
  PlacedState(std::shared_ptr<Store> store, std::shared_ptr<PlacedModel> placed_model,
              PlacedOptions options, std::shared_ptr<Group> ranks);

  /// Finds the model's placements, unless the known placements are still valid. Collective.
  void place(Schema schema, bool has_new_findings = false);
  /// Makes a host copy for `weights`, and logs `reason`. Collective.
  void make_host_copy(const std::string& reason);

  /// Throws SchemaMismatch if the model has tensors that `wanted` lacks, unless they are known to
  /// be frozen.
  void check_frozen(const Record& wanted);

  const std::shared_ptr<PlacedModel> model;
  const std::shared_ptr<Group> group;
  const fs::path start_path;
  const Cast frozen;  ///< `keep` has the patterns of PlacedOptions::frozen.
  Reader reader;
  Mutex busy;  ///< Guards the members below.
  size_t rank_count = 1;
  std::optional<ScratchFolder> scratch;  ///< Holds the host copy, if the options name no folder.
  std::optional<SyncedFolder> host_copy;
  std::unique_ptr<CheckpointFiles> start;  ///< The checkpoint that the model started from.
  /// The `content` of the untrained tensors that `start` was proved to have, and those tensors.
  std::pair<std::string, Schema> untrained;
  Findings findings;
  std::shared_ptr<PlacedWeights> weights;
  /// The version of the last commit that succeeded.
  std::shared_ptr<const VersionManifest> written;
  bool has_failed_commit = false;
  /// The last commit's edits. The next call frees them, since freeing would lengthen the pause.
  std::pair<GpuReplay, std::deque<ShadowLayers::Change>> written_edits;
};

/// The holder for placed memory, and the update that it prepares.
class PlacedHolder final : public Holder {
 public:
  enum class Plan : uint8_t { kNothing, kPatchInPlace, kFullReload };

  PlacedHolder(PlacedState& state, bool asks_for_reload)
      : state_(state), asks_for_reload_(asks_for_reload) {}

  Plan plan() const { return plan_; }
  /// Writes the update to the model, and frees the update's memory. Collective.
  void write();

  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  std::optional<Digest> measure() override;
  void prepare(const std::vector<Patch>& patches) override;
  void finish(const Synced& synced, uint64_t highest) override;
  bool is_trusted() const override { return !must_reload() && weights().is_proved(); }
  bool needs_anchor() const override { return plan_ == Plan::kFullReload; }
  RouteFinder::Needs needs() const override;
  std::unique_ptr<Holder> host_copy() override;
  std::string describe_damage() const override { return weights().describe_differing(damaged_); }

 private:
  const StreamContext& context() const { return state_.reader.context(); }
  PlacedWeights& weights() const { return *state_.weights; }
  bool must_reload() const;
  Plan plan_after_measuring() const;
  /// Accepts the placements that `measured_` proves, and plans a reload if any remain unproved.
  void prove_placements(const std::vector<uint64_t>* crcs);
  /// Why patches in `codec` need a host copy on this rank. Empty if they do not.
  std::string codec_problem(Codec codec) const;
  void make_host_copy_if_needed();
  /// A tensor of the wanted version, proved by its checksum.
  TensorChanges read_wanted(const std::string& name) const;
  /// Stages the changes, and returns whether they would give every rank the wanted version.
  bool stage();
  void write_in_place();
  void load_completely();

  PlacedState& state_;
  const bool asks_for_reload_;
  Record wanted_;
  bool is_committed_ = false;  ///< Whether the wanted version is the last committed version.
  Plan plan_ = Plan::kPatchInPlace;
  std::weak_ptr<PlacedWeights> staged_for_;
  TensorCrcs measured_;  ///< Empty while the committed version is trusted.
  /// The measured CRCs, completed with the known CRCs of the tensors that no rank holds.
  std::vector<uint64_t> crcs_;
  std::vector<size_t> damaged_;
  EngineLoad load_;
  Staged staged_;
  std::deque<ShadowLayers::Change> shadowed_;
};

}  // namespace weightpulse
