#include "stream/subscribe/synced_folder.h"

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace weightpulse {
namespace {

using nlohmann::json;

/// Empty unless `bytes` are a complete, valid note.
std::optional<SyncedFolder::Note> parse_note(ByteView bytes) {
  if (is_nested_too_deeply(as_text(bytes))) return std::nullopt;
  try {
    const json in = json::parse(bytes);
    if (!in.at("sequence").is_number_unsigned() || !in.at("highest").is_number_unsigned() ||
        !in.at("step").is_number_integer())
      return std::nullopt;
    Version version = {in.at("sequence"), {}, in.at("step"), in.at("time")};
    const Bytes digest = from_hex(in.at("digest").get<std::string>()).value_or(Bytes());
    if (digest.size() != version.digest.bytes.size()) return std::nullopt;
    std::ranges::copy(digest, version.digest.bytes.begin());
    SyncedFolder::Note note = {{in.at("stream"), in.at("highest"), version,
                                in.value("moves", std::map<std::string, uint64_t>())},
                               in.at("files"),
                               in.value("weights", std::vector<std::string>()),
                               in.value("untrained", std::set<std::string>())};
    if (note.stream.empty()) return std::nullopt;
    return note;
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

SyncedFolder::SyncedFolder(const StreamContext& context, const fs::path& path, Use use)
    : context_(context), path_(local_path(path)), use_(use) {
  if (path_.empty()) throw InvalidArgument("the path of the folder is empty");
  if (is_present(path_) && !is_folder(path_))
    throw InvalidArgument(concat(path_, " is a file; name a folder"));
}

fs::path SyncedFolder::note_path() const { return path_ / ".weightpulse.json"; }

SyncedFolder::Note SyncedFolder::read_note(const fs::path& path) const {
  constexpr uint64_t kMaxNoteBytes = 16 << 20;
  const std::optional<File> file = File::open_if_exists(path);
  if (!file) return {};
  if (std::optional<Note> note =
          file->size() <= kMaxNoteBytes ? parse_note(file->read_all()) : std::nullopt)
    return std::move(*note);
  if (context_.keyring().checks_signatures()) {
    throw TrustError(concat(path,
                            " is damaged, so a rollback or another stream would go unnoticed; "
                            "delete it to accept what ",
                            context_.store().name(), " offers now"));
  }
  context_.warn_once(CorruptData(concat(path, " is damaged")), "going by the weights alone");
  return {};
}

SyncedFolder::Note SyncedFolder::note() const {
  // Read the next note first, so that a reader without the lock cannot miss it during its rename.
  Note next = next_note();
  Note note = read_note(note_path());
  if (!next.stream.empty()) {
    // The folder may have files of both versions.
    std::ranges::move(note.side_files, std::back_inserter(next.side_files));
    std::ranges::move(note.weights_names, std::back_inserter(next.weights_names));
    next.untrained.merge(note.untrained);
    note = std::move(next);
  }
  if (is_unfinished()) note.version.reset();
  return note;
}

bool SyncedFolder::is_unfinished() const {
  return is_present(next_note_path()) || is_present(journal_path());
}

void SyncedFolder::begin_writing(const Note& next) const {
  json out = {{"stream", next.stream},
              {"highest", next.highest},
              {"sequence", next.version->sequence},
              {"digest", next.version->digest.hex()},
              {"step", next.version->step},
              {"time", next.version->time},
              {"files", next.side_files},
              {"weights", next.weights_names}};
  if (!next.moves.empty()) out["moves"] = next.moves;
  if (!next.untrained.empty()) out["untrained"] = next.untrained;
  replace_file(next_note_path(), as_bytes(out.dump(2) + "\n"));
}

const FolderFiles& SyncedFolder::files(const Record& record) {
  const std::string content = record.files ? record.files->content : "";
  if (content != files_content_) files_ = read_folder_files(context_, record);
  files_content_ = content;
  // Side files may be programs, and whoever asks an engine for an update may choose the stream.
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
  return published_ ? &*published_ : nullptr;
}

const std::vector<std::string>& SyncedFolder::weights_names(const Record& record) {
  const FilePlan* plan = use_ == Use::kAsPublished ? published(record) : nullptr;
  return plan != nullptr ? plan->weights_names : files(record).weights_names;
}

}  // namespace weightpulse
