#pragma once

#include "base/path_lock.h"
#include "checkpoint/save.h"
#include "stream/subscribe/journal.h"
#include "stream/subscribe/synced_folder.h"

namespace weightpulse {

/// The hidden folder beside a GGUF file that has its note, its journal and any download.
fs::path state_folder_of(const fs::path& file);

/// The holder for the files of a GGUF model. It keeps their folder locked while it lives, and
/// `finish` puts the new version in place.
class GgufHolder final : public Holder {
 public:
  /// `first` is an absolute path, and `state` its hidden folder.
  GgufHolder(fs::path first, const SyncedFolder& state, FileWriting writing)
      : first_(std::move(first)), state_(state), writing_(std::move(writing)) {}
  ~GgufHolder() override;

  /// Also ends a write in place that was cut short, which takes no store.
  std::optional<Note> lock() override;
  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  std::optional<Digest> measure() override;
  void prepare(const std::vector<Patch>& patches) override;
  void finish(const Synced& synced, uint64_t highest) override;

 private:
  /// Null if they are missing or damaged.
  std::unique_ptr<CheckpointFiles> open_files() const;
  /// Empty if the files that are there can take `plan` in place.
  std::string obstacle_to(const FilePlan& plan) const;

  const fs::path first_;
  const SyncedFolder& state_;
  const FileWriting writing_;
  std::unique_ptr<PathLock> lock_;
  SyncedFolder::Note note_;
  Record wanted_;
  std::unique_ptr<CheckpointFiles> old_;
  std::optional<PendingFile> journal_;  ///< It takes the place of `fresh_`.
  std::vector<PendingFile> fresh_;
  std::string obstacle_;
};

}  // namespace weightpulse
