#pragma once

#include <deque>

#include "placed/tiling.h"

namespace weightpulse {

/// The layers of one rank that the model builds aside, and what their live memory is proved to
/// hold. Only `vouch` is collective.
class ShadowLayers {
 public:
  struct Layer {
    size_t number;  ///< In Placements::layers.
    std::vector<size_t> tensors;
  };

  /// A layer's live memory, and what a shadow showed that it must hold.
  struct Contents {
    std::shared_ptr<const PlacedMemory> memory;
    std::vector<uint64_t> remainders;  ///< One for each part of `memory`.
    std::vector<uint64_t> crcs;        ///< Of the stream's tensors that the shadow was built from.
  };

  /// The difference between a layer's shadow and its live memory.
  struct Change {
    size_t layer;
    Contents after;
    Staged edits;
  };

  ShadowLayers(PlacedModel& model, std::vector<Layer> layers, Execution execution);

  const std::vector<Layer>& layers() const { return layers_; }

  /// Builds the shadow of `layers()[layer]` and frees it again. `crcs` has the CRC of each tensor
  /// of the stream that `read` gives.
  Change compare(size_t layer, const PlacedModel::Read& read, const std::vector<uint64_t>& crcs);
  /// Reads every layer, and compares those that were altered or whose tensors change.
  std::deque<Change> stage(const PlacedModel::Read& read, const std::vector<uint64_t>& crcs);
  void write(const Change& change);

  /// Reads every layer, to find those that were altered.
  void check();
  /// For each of `count` tensors, the CRC that all layers on all ranks were built from. An entry is
  /// empty if the layers disagree, or if the last reading found one altered.
  TensorCrcs vouch(Group& group, size_t count) const;

 private:
  bool is_intact(size_t layer) const;

  PlacedModel& model_;
  std::vector<Layer> layers_;
  Execution execution_;
  std::vector<Contents> contents_;
  std::vector<bool> was_intact_;
};

}  // namespace weightpulse
