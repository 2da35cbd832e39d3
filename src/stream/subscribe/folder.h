#pragma once

#include "stream/format/attachments.h"
#include "stream/read/catch_up.h"

namespace weightpulse {

/// A Hugging Face folder that holds a version of a stream. Files are replaced and never changed,
/// so whoever has one open keeps a whole version.
class SyncedFolder {
 public:
  /// What it remembers between runs: a hint, and a guard against rollback. The weights themselves
  /// are always proved.
  struct Note {
    std::string stream;
    uint64_t highest = 0;
    std::optional<Version> version;
    std::vector<std::string> side_files;
  };

  /// `context` must outlive it.
  SyncedFolder(const StreamContext& context, fs::path path);
  const fs::path& path() const { return path_; }
  fs::path note_path() const;
  Note note() const;

  /// Creates the folder and keeps other processes out. The calls below need that.
  File lock() const;
  /// With `keep_changes` it also leaves an absolute patch from the weights that it replaces.
  Synced update(RouteFinder& routes, const Record& wanted, uint64_t highest, bool keep_changes);
  /// That patch, if it is sound, starts from `base`, and the folder is at `version`.
  std::optional<Patch> changes(const Digest& base, const Version& version);
  /// Opens the weights, which should be those of `record`.
  std::unique_ptr<CheckpointFiles> open(const Record& record);

 private:
  void load_files(const Record& record);

  const StreamContext& context_;
  fs::path path_;
  RepairGuard guard_;
  FolderFiles files_;
  std::string files_content_;
};

}  // namespace weightpulse
