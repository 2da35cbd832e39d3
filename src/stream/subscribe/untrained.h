#pragma once

#include "checkpoint/save.h"
#include "stream/subscribe/synced_folder.h"

namespace weightpulse {

/// The tensors that a folder's model has beside the stream's, such as draft layers. They are the
/// ones that travel with the version, or else the ones that the folder had before its first sync.
class UntrainedTensors {
 public:
  /// `held` shows all the tensors of the folder's files, and is null if there are none.
  UntrainedTensors(SyncedFolder& folder, const SyncedFolder::Note& note, const Record& wanted,
                   std::unique_ptr<CheckpointFiles> held);

  const Schema& tensors() const { return source_ ? source_->schema() : none_; }
  /// Whether the folder's files have the tensors already.
  bool is_in_folder() const { return !anchor_; }
  /// Whether the folder has untrained tensors of its own that the new files would lose.
  bool displaces_any() const { return displaces_any_; }
  /// Call only if there are tensors.
  ProvedSource proved(const Execution& execution) const;

 private:
  Schema none_;
  std::optional<Patch> anchor_;
  std::unique_ptr<Source> source_;
  bool displaces_any_ = false;
};

}  // namespace weightpulse
