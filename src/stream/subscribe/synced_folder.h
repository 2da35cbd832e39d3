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
  Note note() const;
  void write_note(const Note& note) const;
  /// What the folder needs beside the weights of `record`, downloaded unless it is at hand.
  const FolderFiles& files(const Record& record);
  /// The same for the files that `record` was published from. Null if there were none.
  const FilePlan* published(const Record& record);
  /// Where the weights of `record` go.
  const std::vector<std::string>& weights_names(const Record& record);

 private:
  const StreamContext& context_;
  fs::path path_;
  Use use_;
  FolderFiles files_;
  std::string files_content_;
  std::optional<FilePlan> published_;
  std::string headers_content_;
};

}  // namespace weightpulse
