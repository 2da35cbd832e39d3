#pragma once

#include "base/path_lock.h"
#include "stream/format/attachments.h"
#include "stream/read/holder.h"

namespace weightpulse {

/// A Hugging Face folder that holds a version of a stream. Files are replaced and never changed,
/// so whoever has one open keeps a whole version.
class SyncedFolder {
 public:
  /// A hint, and a guard against rollback. The weights themselves are always proved.
  struct Note : Holder::Note {
    std::vector<std::string> side_files;
  };

  /// `context` must outlive it.
  SyncedFolder(const StreamContext& context, const fs::path& path);
  const StreamContext& context() const { return context_; }
  const fs::path& path() const { return path_; }
  fs::path note_path() const;
  Note note() const;
  /// What the folder needs beside the weights of `record`, downloaded unless it is at hand.
  const FolderFiles& files(const Record& record);

 private:
  const StreamContext& context_;
  fs::path path_;
  FolderFiles files_;
  std::string files_content_;
};

/// The holder for a folder, which it keeps locked while it lives. Nobody has to pause for a rename,
/// so `finish` already puts the new version in place.
class FolderHolder : public Holder {
 public:
  explicit FolderHolder(SyncedFolder& folder) : folder_(folder) {}
  /// Removes a folder that it made and never filled.
  ~FolderHolder() override;

  std::optional<Note> lock() override;
  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  std::optional<Digest> measure() override;
  void prepare(const std::vector<Patch>& patches) override;
  void finish(const Synced& synced, uint64_t highest) override;

 protected:
  /// The folder's weights as they are now, or null if they cannot be read.
  std::unique_ptr<CheckpointFiles> open_weights() const;

  SyncedFolder& folder_;
  Record wanted_;
  SyncedFolder::Note note_;
  std::unique_ptr<CheckpointFiles> old_;

 private:
  bool is_new_ = false;
  std::unique_ptr<PathLock> lock_;
  std::vector<PendingFile> weights_;
  Schema new_tensors_;  ///< Set only if the folder has no note.
};

}  // namespace weightpulse
