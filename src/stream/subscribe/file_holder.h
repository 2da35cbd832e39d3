#pragma once

#include "base/path_lock.h"
#include "checkpoint/save.h"
#include "stream/subscribe/journal.h"
#include "stream/subscribe/model_files.h"
#include "stream/subscribe/synced_folder.h"

namespace weightpulse {

/// How a holder writes its files.
struct FileWriting {
  bool in_place = false;
  /// Called once a version is proved, before a byte of the model changes.
  std::function<void()> before = [] {};
};

/// The holder for weights in files, which stay locked while the holder lives. A subclass gives the
/// layout: a Hugging Face folder, or the files of a GGUF model. `finish` itself puts the new
/// version in place, since programs that read the files need no pause for a rename, and are drained
/// before a write in place. Other programs may change the files at any moment, so `finish` throws
/// FilesChanged unless the files are still the ones that were proved.
class FileHolder : public Holder {
 public:
  /// Removes the folder if the holder created it and left it empty.
  ~FileHolder() override;

  std::optional<Note> lock() final;
  std::optional<Digest> measure() override;
  void prepare(const std::vector<Patch>& patches) final;
  /// Whether the files turned out not to hold the version that their note names.
  bool has_found_damage() const { return has_found_damage_; }

 protected:
  /// `folder` has the note, and must outlive the holder. The weights lie in `model_folder`.
  FileHolder(SyncedFolder& folder, fs::path model_folder, FileWriting writing)
      : folder_(folder), model_folder_(std::move(model_folder)), writing_(std::move(writing)) {}

  /// The weights as they are now. Null if they are missing or damaged.
  virtual std::unique_ptr<CheckpointFiles> open_weights() = 0;
  /// Every path at which a loader might find weights, even if the file cannot be read.
  virtual std::vector<fs::path> list_weights() = 0;
  /// Proves patches that fit `old_`, and either writes `new_files_` or sets `write_in_place_`.
  virtual void stage(const std::vector<Patch>& patches) = 0;

  const Execution& execution() const { return folder_.context().execution(); }
  /// Opens `old_`. If a write in place was cut short, completes that write and returns the new
  /// digest. A journal that does not fit the files is deleted.
  std::optional<Digest> open_old();
  /// Proves `patches` against `old_`, and sets `write_in_place_` to make their changes.
  void prepare_journal(const std::vector<Patch>& patches);
  /// Whether no sync has written here, and the files are the checkpoint that the stream starts
  /// from. The stream cannot give that back.
  bool holds_start() const;
  /// Whether no sync has written here, and the files hold no version that the stream offers.
  bool holds_unknown_model(const Synced& synced) const;
  /// Throws FilesChanged if any weights have been written, linked or replaced since `open_old`.
  void check_unchanged();
  /// Call once the new files are durable, just before the first change to the model.
  void begin_writing(const SetAside& aside, SyncedFolder::Note note);
  void end_writing();

  SyncedFolder& folder_;
  const fs::path model_folder_;
  const FileWriting writing_;
  std::unique_ptr<PathLock> lock_;
  SyncedFolder::Note note_;
  Record wanted_;
  std::unique_ptr<CheckpointFiles> old_;
  std::vector<PendingFile> new_files_;
  /// If set, changes `old_` in place to the wanted version, and no new weights files are needed.
  std::function<void()> write_in_place_;

 private:
  /// The stamp of each weights file, by its path with all symbolic links resolved.
  using Stamps = std::map<fs::path, std::optional<FileStamp>>;
  Stamps stamp_weights();

  Stamps stamps_;
  std::optional<Digest> measured_;
  bool has_found_damage_ = false;
  bool removes_empty_folder_ = false;
};

}  // namespace weightpulse
