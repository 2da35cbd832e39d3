#include "stream/subscribe/folder.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/save.h"
#include "stream/subscribe/model_files.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::string_view kNoteName = ".weightpulse.json";

void write_note(const fs::path& folder, const Record& record, uint64_t highest,
                const std::vector<std::string>& files) {
  const json out = {{"stream", record.stream},
                    {"highest", highest},
                    {"sequence", record.version.sequence},
                    {"digest", record.version.digest.hex()},
                    {"step", record.version.step},
                    {"time", record.version.time},
                    {"files", files}};
  replace_file(folder / kNoteName, as_bytes(out.dump(2) + "\n"));
}

}  // namespace

SyncedFolder::SyncedFolder(const StreamContext& context, const fs::path& path)
    : context_(context), path_(expand_home(path)) {
  if (path_.empty()) throw InvalidArgument("the path of the folder is empty");
  if (is_present(path_) && !is_folder(path_))
    throw InvalidArgument(concat(path_, " is a file; name a folder"));
}

fs::path SyncedFolder::note_path() const { return path_ / kNoteName; }

SyncedFolder::Note SyncedFolder::note() const {
  if (!is_present(note_path())) return {};
  try {
    const json in = json::parse(read_file(note_path(), 16 << 20));
    Version version = {in.at("sequence"), {}, in.at("step"), in.at("time")};
    Bytes digest = from_hex(in.at("digest").get<std::string>()).value_or(Bytes());
    digest.resize(version.digest.bytes.size());
    std::ranges::copy(digest, version.digest.bytes.begin());
    return {{in.at("stream"), in.at("highest"), version}, in.at("files")};
  } catch (const json::exception&) {
    context_.warn(concat(note_path(), " is damaged; going by the weights alone"));
    return {};
  }
}

const FolderFiles& SyncedFolder::files(const Record& record) {
  const std::string content = record.files ? record.files->content : "";
  if (content != files_content_) files_ = read_folder_files(context_, record);
  files_content_ = content;
  return files_;
}

FolderHolder::~FolderHolder() {
  weights_.clear();
  std::error_code unless_empty;
  if (is_new_) fs::remove(folder_.path(), unless_empty);
}

std::optional<Holder::Note> FolderHolder::lock() {
  if (lock_) return note_;
  is_new_ = !is_folder(folder_.path());
  create_folders(folder_.path());
  lock_ = PathLock::take(folder_.path());
  remove_pending_files(folder_.path());
  note_ = folder_.note();
  return note_;
}

std::unique_ptr<CheckpointFiles> FolderHolder::open_weights() const {
  const fs::path file = folder_.path() / folder_.files(wanted_).weights_name;
  try {
    return std::make_unique<CheckpointFiles>(is_present(file) ? file : folder_.path());
  } catch (const Error&) {
    return nullptr;
  }
}

void FolderHolder::attach(const Record& wanted, const std::optional<Version>& /*committed*/) {
  wanted_ = wanted;
  weights_.clear();
  old_ = open_weights();
}

std::optional<Digest> FolderHolder::measure() {
  return old_ ? std::optional(scan(*old_, folder_.context().execution())) : std::nullopt;
}

void FolderHolder::prepare(const std::vector<Patch>& patches) {
  if (patches.front().base() && (!old_ || old_->schema() != patches.front().tensors()))
    throw BaseMismatch("they are missing, unreadable or have other tensors");
  weights_.clear();
  const PatchedSource source(old_.get(), patches);
  weights_ = write_safetensors(source, folder_.path() / folder_.files(wanted_).weights_name,
                               folder_.context().execution(), short_hex(wanted_.version.digest));
  if (!note_.version) new_tensors_ = source.schema();
}

void FolderHolder::finish(const Synced& /*synced*/, uint64_t highest) {
  const fs::path& path = folder_.path();
  const FolderFiles& files = folder_.files(wanted_);
  if (!note_.version && !weights_.empty())
    move_aside_unrelated(folder_.context(), path, files.weights_name, new_tensors_);
  // All is written before anything appears, so a full disk changes nothing. The weights then come
  // first, so that a crash never leaves a new config beside old ones.
  std::vector<PendingFile> side_files = write_side_files(files.side_files, path);
  const std::vector<fs::path> old_files = weight_files_of(path, files.weights_name);
  std::set<fs::path> current;
  for (PendingFile& file : weights_) {
    file.replace();
    current.insert(file.path());
  }
  // Some engines would prefer shards that a single file has replaced.
  if (weights_.empty() && is_present(path / files.weights_name))
    current = {path / files.weights_name};
  for (const fs::path& file : old_files) {
    if (!current.empty() && !current.contains(file)) remove_file(file);
  }
  for (PendingFile& file : side_files) file.replace();

  // A version that has no side files at all leaves the earlier ones.
  std::vector<std::string> names = wanted_.files ? std::vector<std::string>() : note_.side_files;
  for (const auto& [name, bytes] : files.side_files) names.push_back(name);
  for (const std::string& name : note_.side_files) {
    if (wanted_.files && is_side_file(name) && !files.side_files.contains(name))
      remove_file(path / name);
  }
  write_note(path, wanted_, highest, names);
}

}  // namespace weightpulse
