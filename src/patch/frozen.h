#pragma once

#include <shared_mutex>

#include "patch/snapshot.h"

namespace weightpulse {

/// A fixed view of a snapshot's present weights, while later edits advance the snapshot. The view
/// keeps the bits that edits overwrite, so it needs no second copy of the model. Threads may share
/// it.
class FrozenSnapshot final : public Source {
 public:
  /// `snapshot` must outlive the FrozenSnapshot.
  explicit FrozenSnapshot(const Snapshot& snapshot);
  std::unique_ptr<Reader> reader() const override;

  /// Call this in place of Snapshot::swap_with while the snapshot is frozen.
  void swap_with(Edits& edits, const Execution& execution);

 private:
  const Snapshot& snapshot_;
  mutable std::shared_mutex mutex_;
  /// For each cell, by tensor and offset: the bits that each edit overwrote, the oldest edit first.
  std::map<std::pair<size_t, uint64_t>, std::vector<Edit>> overwritten_;
};

}  // namespace weightpulse
