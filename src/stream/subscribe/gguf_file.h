#pragma once

#include "stream/subscribe/file_holder.h"

namespace weightpulse {

/// The hidden folder beside a GGUF file, which holds the file's note, journal and any download.
fs::path state_folder_of(const fs::path& file);

/// The layout of a GGUF model, which may be split into several files.
class GgufHolder final : public FileHolder {
 public:
  /// `first` is the absolute path of the model's first file, and `state` its hidden folder.
  GgufHolder(fs::path first, SyncedFolder& state, FileWriting writing)
      : FileHolder(state, first.parent_path(), std::move(writing)), first_(std::move(first)) {}

  /// Completes a write in place that was cut short, without using the store.
  void recover();

  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  void finish(const Synced& synced, uint64_t highest) override;

 private:
  std::unique_ptr<CheckpointFiles> open_weights() override;
  std::vector<fs::path> list_weights() override;
  /// Throws Conflict if a write in place was requested, but the existing files do not allow one.
  void stage(const std::vector<Patch>& patches) override;
  /// Why the existing files cannot be changed to `plan` in place. Empty if they can.
  std::string obstacle_to(const FilePlan& plan) const;

  const fs::path first_;
};

}  // namespace weightpulse
