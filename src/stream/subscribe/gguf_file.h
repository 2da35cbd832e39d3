#pragma once

#include "stream/subscribe/file_holder.h"

namespace weightpulse {

/// The hidden folder beside a GGUF file that has its note, its journal and any download.
fs::path state_folder_of(const fs::path& file);

/// The layout of a GGUF model, which may be split into several files.
class GgufHolder final : public FileHolder {
 public:
  /// `first` is an absolute path, and `state` its hidden folder.
  GgufHolder(fs::path first, SyncedFolder& state, FileWriting writing)
      : FileHolder(state, first.parent_path(), std::move(writing)), first_(std::move(first)) {}

  /// Ends a write in place that was cut short, which takes no store.
  void recover();

  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  void finish(const Synced& synced, uint64_t highest) override;

 private:
  std::unique_ptr<CheckpointFiles> open_weights() override;
  std::vector<fs::path> list_weights() override;
  /// Throws Conflict if the write is to be in place, and the file that is there cannot take that.
  void stage(const std::vector<Patch>& patches) override;
  /// Empty if the files that are there can take `plan` in place.
  std::string obstacle_to(const FilePlan& plan) const;

  const fs::path first_;
};

}  // namespace weightpulse
