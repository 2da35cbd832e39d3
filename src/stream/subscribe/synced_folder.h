#pragma once

#include "stream/format/attachments.h"
#include "stream/read/holder.h"

namespace weightpulse {

/// A Hugging Face folder that holds a version of a stream. Except in a host copy or on request,
/// files are replaced and never changed, so whoever has one open keeps a whole version.
class SyncedFolder {
 public:
  /// A hint, and a guard against rollback. The weights themselves are always proved.
  struct Note : Holder::Note {
    std::vector<std::string> side_files;
    std::vector<std::string> weights_names;
  };
  enum class Use : uint8_t { kModel, kAsPublished, kHostCopy };

  /// `context` must outlive it.
  SyncedFolder(const StreamContext& context, const fs::path& path, Use use = Use::kModel);
  const StreamContext& context() const { return context_; }
  const fs::path& path() const { return path_; }
  Use use() const { return use_; }
  fs::path note_path() const;
  fs::path next_note_path() const { return path_ / kNextNoteName; }
  fs::path journal_path() const { return path_ / kJournalName; }
  /// Its `stream` is empty if no sync has written here, and it has no `version` while the folder is
  /// unfinished. A damaged note counts as none, but throws TrustError if signatures are checked.
  Note note() const;
  /// Whether a sync is changing the model, or was cut short at that.
  bool is_unfinished() const;
  /// Comes before the first change to the model. The folder is unfinished until `end_writing`.
  void begin_writing(const Note& next) const;
  /// The note that an unfinished folder is about to get.
  Note next_note() const { return read_note(next_note_path()); }
  /// Makes the next note the folder's own.
  void end_writing() const { rename_file(next_note_path(), note_path()); }
  /// What the folder needs beside the weights of `record`, downloaded unless it is at hand.
  const FolderFiles& files(const Record& record);
  /// The same for the files that `record` was published from. Null if there were none.
  const FilePlan* published(const Record& record);
  /// Where the weights of `record` go.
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
