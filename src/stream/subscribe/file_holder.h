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

/// The holder for weights in files, which it keeps locked while it lives. A subclass gives the
/// layout: a Hugging Face folder, or the files of a GGUF model. No reader has to pause for a
/// rename, and readers leave before a write in place, so `finish` already puts the new version in
/// place. Other programs may change the files at any moment, so `finish` throws FilesChanged unless
/// they are still the ones that were proved.
class FileHolder : public Holder {
 public:
  /// Removes a folder that the holder made and never filled.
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
  /// Every path at which a loader might find weights, whether or not those can be read.
  virtual std::vector<fs::path> list_weights() = 0;
  /// Proves patches that fit `old_`, and either writes `new_files_` or sets `write_in_place_`.
  virtual void stage(const std::vector<Patch>& patches) = 0;

  const Execution& execution() const { return folder_.context().execution(); }
  /// Opens `old_`. If a write in place was cut short, it ends that write and returns its digest.
  /// A journal that does not fit the files is dropped.
  std::optional<Digest> open_old();
  /// Proves `patches` against `old_`, and sets `write_in_place_` to make their changes.
  void prepare_journal(const std::vector<Patch>& patches);
  /// Whether no sync has written here, and what is here is no version that the stream offers.
  bool holds_unknown_model(const Synced& synced) const;
  /// Throws FilesChanged if any weights have been written, linked or replaced since `open_old`.
  void check_unchanged();
  /// Comes once the new files are durable, just before the first change to the model.
  void begin_writing(const SetAside& aside, const SyncedFolder::Note& note);
  void end_writing();

  SyncedFolder& folder_;
  const fs::path model_folder_;
  const FileWriting writing_;
  std::unique_ptr<PathLock> lock_;
  SyncedFolder::Note note_;
  Record wanted_;
  std::unique_ptr<CheckpointFiles> old_;
  std::vector<PendingFile> new_files_;
  /// If it is set, it changes `old_` to the wanted version, and no new weights files are needed.
  std::function<void()> write_in_place_;

 private:
  /// By the path that each file has once all links are followed.
  using Stamps = std::map<fs::path, std::optional<FileStamp>>;
  Stamps stamp_weights();

  Stamps stamps_;
  std::optional<Digest> measured_;
  bool has_found_damage_ = false;
  bool removes_empty_folder_ = false;
};

}  // namespace weightpulse
