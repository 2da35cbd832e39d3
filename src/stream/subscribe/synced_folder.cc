#include "stream/subscribe/synced_folder.h"

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace weightpulse {

using nlohmann::json;

SyncedFolder::SyncedFolder(const StreamContext& context, const fs::path& path, Use use)
    : context_(context), path_(expand_home(path)), use_(use) {
  if (path_.empty()) throw InvalidArgument("the path of the folder is empty");
  if (is_present(path_) && !is_folder(path_))
    throw InvalidArgument(concat(path_, " is a file; name a folder"));
}

fs::path SyncedFolder::note_path() const { return path_ / ".weightpulse.json"; }

SyncedFolder::Note SyncedFolder::note() const {
  if (!is_present(note_path())) return {};
  try {
    const json in = json::parse(read_file(note_path(), 16 << 20));
    Version version = {in.at("sequence"), {}, in.at("step"), in.at("time")};
    Bytes digest = from_hex(in.at("digest").get<std::string>()).value_or(Bytes());
    digest.resize(version.digest.bytes.size());
    std::ranges::copy(digest, version.digest.bytes.begin());
    return {{in.at("stream"), in.at("highest"), version},
            in.at("files"),
            in.value("weights", std::vector<std::string>())};
  } catch (const json::exception&) {
    context_.warn(concat(note_path(), " is damaged; going by the weights alone"));
    return {};
  }
}

void SyncedFolder::write_note(const Note& note) const {
  const json out = {{"stream", note.stream},
                    {"highest", note.highest},
                    {"sequence", note.version->sequence},
                    {"digest", note.version->digest.hex()},
                    {"step", note.version->step},
                    {"time", note.version->time},
                    {"files", note.side_files},
                    {"weights", note.weights_names}};
  replace_file(note_path(), as_bytes(out.dump(2) + "\n"));
}

const FolderFiles& SyncedFolder::files(const Record& record) {
  const std::string content = record.files ? record.files->content : "";
  if (content != files_content_) files_ = read_folder_files(context_, record);
  files_content_ = content;
  // They may be programs, and whoever asks an engine for an update may choose the stream.
  if (use_ == Use::kHostCopy) files_.side_files.clear();
  return files_;
}

const FilePlan* SyncedFolder::published(const Record& record) {
  const std::string content = record.headers ? record.headers->content : "";
  if (content != headers_content_) {
    headers_content_.clear();
    published_.reset();
    try {
      if (record.headers) published_ = read_file_plan(context_, record);
      headers_content_ = content;
    } catch (const Error& error) {
      if (!is_bad_data(error) || use_ == Use::kAsPublished) throw;
      context_.warn_once(error, "going on without the metadata of the published files");
    }
  }
  if (!record.headers && use_ == Use::kAsPublished) {
    context_.warn_once(
        NotFound(concat(context_.store().name(), " has no record of published files")),
        "the weights become one file");
  }
  return published_ ? &*published_ : nullptr;
}

const std::vector<std::string>& SyncedFolder::weights_names(const Record& record) {
  const FilePlan* plan = use_ == Use::kAsPublished ? published(record) : nullptr;
  return plan != nullptr ? plan->weights_names : files(record).weights_names;
}

}  // namespace weightpulse
