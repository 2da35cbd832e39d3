#include "stream/subscribe/folder.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/save.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::string_view kNoteName = ".weightpulse.json";

void write_note(const fs::path& folder, const Record& record, uint64_t highest,
                const SideFiles& files) {
  json out = {{"stream", record.stream},
              {"highest", highest},
              {"sequence", record.version.sequence},
              {"digest", record.version.digest.hex()},
              {"step", record.version.step},
              {"time", record.version.time},
              {"files", json::array()}};
  for (const auto& [name, bytes] : files) out["files"].push_back(name);
  replace_file(folder / kNoteName, as_bytes(out.dump(2) + "\n"));
}

/// Removes the shards that the single file `name` has replaced, which some engines would prefer.
void remove_shards(const fs::path& folder, const std::string& name) {
  const fs::path index = folder / (name + ".index.json");
  if (!is_present(index) || !is_present(folder / name)) return;
  try {
    for (const auto& [tensor, shard] : read_weight_map(index)) {
      if (shard != name && shard.ends_with(".safetensors")) remove_file(folder / shard);
    }
  } catch (const CorruptData&) {  // NOLINT(bugprone-empty-catch): a damaged index still has to go.
  }
  remove_file(index);
}

}  // namespace

SyncedFolder::SyncedFolder(const StreamContext& context, fs::path path)
    : context_(context), path_(std::move(path)) {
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
  weights_.reset();
  std::error_code unless_empty;
  if (is_new_) fs::remove(folder_.path(), unless_empty);
}

std::optional<Holder::Note> FolderHolder::lock() {
  is_new_ = !is_folder(folder_.path());
  create_folders(folder_.path());
  lock_ = File::lock_folder(folder_.path());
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
  weights_.reset();
  old_ = open_weights();
}

std::optional<Digest> FolderHolder::measure() {
  return old_ ? std::optional(scan(*old_, folder_.context().execution())) : std::nullopt;
}

void FolderHolder::prepare(const std::vector<Patch>& patches) {
  if (patches.front().base() && (!old_ || old_->schema() != patches.front().tensors()))
    throw BaseMismatch("they are missing, unreadable or have other tensors");
  weights_.reset();
  PendingFile file(folder_.path() / folder_.files(wanted_).weights_name);
  write_safetensors(PatchedSource(old_.get(), patches), file, folder_.context().execution());
  weights_.emplace(std::move(file));
}

void FolderHolder::finish(const Synced& /*synced*/, uint64_t highest) {
  const fs::path& path = folder_.path();
  const FolderFiles& files = folder_.files(wanted_);
  write_side_files(files.side_files, path);
  if (weights_) weights_->replace();
  remove_shards(path, files.weights_name);
  for (const std::string& name : note_.side_files) {
    if (is_side_file(name) && !files.side_files.contains(name)) remove_file(path / name);
  }
  write_note(path, wanted_, highest, files.side_files);
}

}  // namespace weightpulse
