#pragma once

#include <set>

#include "stream/format/attachments.h"
#include "stream/read/holder.h"

namespace weightpulse {

/// A Hugging Face folder that holds a version of a stream. Except in a host copy or on request,
/// files are replaced and never changed, so a program that has a file open keeps a whole version.
class SyncedFolder {
 public:
  /// The version in a note is only a hint and a guard against rollback: weights are always proved.
  struct Note : Holder::Note {
    std::vector<std::string> side_files;
    std::vector<std::string> weights_names;
    std::set<std::string> untrained = {};  ///< See UntrainedTensors.
  };
  enum class Use : uint8_t { kModel, kAsPublished, kHostCopy };

  /// `context` must outlive the SyncedFolder.
  SyncedFolder(const StreamContext& context, const fs::path& path, Use use = Use::kModel);
  const StreamContext& context() const { return context_; }
  const fs::path& path() const { return path_; }
  Use use() const { return use_; }
  fs::path note_path() const;
  fs::path next_note_path() const { return path_ / kNextNoteName; }
  fs::path journal_path() const { return path_ / kJournalName; }
  /// The note's `stream` is empty if no sync has written here, and its `version` is empty while the
  /// folder is unfinished. A damaged note counts as none, but throws TrustError if signatures are
  /// checked.
  Note note() const;
  /// Whether a sync is changing the model, or was cut short while doing so.
  bool is_unfinished() const;
  /// Call before the first change to the model. The folder is unfinished until `end_writing`.
  void begin_writing(const Note& next) const;
  /// The note that an unfinished folder is about to get.
  Note next_note() const { return read_note(next_note_path()); }
  /// Replaces the folder's note with the note that `begin_writing` was given.
  void end_writing() const { rename_file(next_note_path(), note_path()); }
  /// What the folder needs beside the weights of `record`. Downloaded only when it has changed.
  const FolderFiles& files(const Record& record);
  /// The layout of the files that `record` was published from, cached likewise. Null if there were
  /// no such files.
  const FilePlan* published(const Record& record);
  /// The names under which the folder stores the weights of `record`.
  const std::vector<std::string>& weights_names(const Record& record);

 private:
  Note read_note(const fs::path& path) const;

  const StreamContext& context_;
  fs::path path_;
  Use use_;
  FolderFiles files_;
  std::string files_content_;
  std::optional<FilePlan> published_;
  std::string headers_content_;
};

}  // namespace weightpulse
