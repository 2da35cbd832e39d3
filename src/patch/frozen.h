#pragma once

#include <shared_mutex>

#include "patch/snapshot.h"

namespace weightpulse {

/// The weights that a snapshot has now, while edits take it further. It keeps what those overwrite,
/// and so needs no second copy of the model. Threads may share it.
class FrozenSnapshot final : public Source {
 public:
  /// `snapshot` must outlive this.
  explicit FrozenSnapshot(const Snapshot& snapshot);
  std::unique_ptr<Reader> reader() const override;

  /// Takes the place of Snapshot::swap_with.
  void swap_with(Edits& edits, const Execution& execution);

 private:
  const Snapshot& snapshot_;
  mutable std::shared_mutex mutex_;
  /// By tensor and offset, what each edit took out of a cell, the oldest first.
  std::map<std::pair<size_t, uint64_t>, std::vector<Edit>> overwritten_;
};

}  // namespace weightpulse
