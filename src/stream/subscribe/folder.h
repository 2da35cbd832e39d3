#pragma once

#include "base/path_lock.h"
#include "checkpoint/save.h"
#include "stream/subscribe/journal.h"
#include "stream/subscribe/synced_folder.h"

namespace weightpulse {

/// The holder for a folder, which it keeps locked while it lives. Nobody has to pause for a rename,
/// and for a write in place readers have left beforehand, so `finish` already puts the new version
/// in place.
class FolderHolder : public Holder {
 public:
  explicit FolderHolder(SyncedFolder& folder, FileWriting writing = {})
      : folder_(folder), writing_(std::move(writing)) {}
  /// Removes a folder that it made and never filled.
  ~FolderHolder() override;

  std::optional<Note> lock() override;
  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  std::optional<Digest> measure() override;
  void prepare(const std::vector<Patch>& patches) override;
  void finish(const Synced& synced, uint64_t highest) override;

 protected:
  /// The folder's weights as they are now, under the stream's names as far as they
  /// fit. Null if they cannot be read.
  std::unique_ptr<CheckpointFiles> open_weights();

  SyncedFolder& folder_;
  Record wanted_;
  SyncedFolder::Note note_;
  std::unique_ptr<CheckpointFiles> old_;
  bool is_foreign_ = false;  ///< `old_` has other names than its files, or lies elsewhere.

 private:
  /// Whether files that hold the right weights would still mislead a loader, or are not as asked.
  bool needs_rewriting();
  /// `tied` are the ties that the trainer had.
  void write(const Source& source, const Prove& prove, const std::vector<uint64_t>& crcs,
             const Ties& tied, bool from_old);
  Omitted choose_omitted(const Schema& schema, const std::vector<uint64_t>& crcs, const Ties& tied,
                         bool from_old);

  const FileWriting writing_;
  bool is_new_ = false;
  std::unique_ptr<PathLock> lock_;
  std::optional<PendingFile> journal_;  ///< It takes the place of `weights_`.
  std::vector<PendingFile> weights_;
  FilePlan plan_;       ///< Of `weights_`.
  Schema new_tensors_;  ///< Set only if the folder has no note.
};

}  // namespace weightpulse
