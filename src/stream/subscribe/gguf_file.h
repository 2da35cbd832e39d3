#pragma once

#include "stream/subscribe/file_holder.h"

namespace weightpulse {

/// The hidden folder beside a GGUF file that has its note, its journal and any download.
fs::path state_folder_of(const fs::path& file);

/// The holder for the files of a GGUF model. It keeps their folder locked while it lives, and
/// `finish` puts the new version in place.
class GgufHolder final : public FileHolder {
 public:
  /// `first` is an absolute path, and `state` its hidden folder.
  GgufHolder(fs::path first, SyncedFolder& state, FileWriting writing)
      : FileHolder(state, std::move(writing)), first_(std::move(first)) {}
  ~GgufHolder() override;

  /// Ends a write in place that was cut short, which takes no store.
  void recover();

  std::optional<Note> lock() override;
  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  /// Throws Conflict if it is to write in place, and the file that is there cannot take that.
  void prepare(const std::vector<Patch>& patches) override;
  void finish(const Synced& synced, uint64_t highest) override;

 private:
  std::unique_ptr<CheckpointFiles> open_weights() override;
  std::vector<fs::path> list_weights() override;
  /// Empty if the files that are there can take `plan` in place.
  std::string obstacle_to(const FilePlan& plan) const;

  const fs::path first_;
  std::vector<PendingFile> fresh_;
};

}  // namespace weightpulse
