#include "stream/subscribe/folder.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/save.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::string_view kNoteName = ".weightpulse.json";
constexpr std::string_view kChangesName = ".weightpulse.patch";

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

/// The weights that the folder holds, if they can be read.
std::unique_ptr<CheckpointFiles> open_weights(const fs::path& folder, const std::string& name) {
  try {
    return std::make_unique<CheckpointFiles>(is_present(folder / name) ? folder / name : folder);
  } catch (const Error&) {
    return nullptr;
  }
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
    return {in.at("stream"), in.at("highest"), version, in.at("files")};
  } catch (const json::exception&) {
    context_.warn(concat(note_path(), " is damaged; going by the weights alone"));
    return {};
  }
}

File SyncedFolder::lock() const {
  create_folders(path_);
  File lock = File::lock_folder(path_);
  remove_pending_files(path_);
  return lock;
}

void SyncedFolder::load_files(const Record& record) {
  const std::string content = record.files ? record.files->content : "";
  if (content == files_content_) return;
  files_ = read_folder_files(context_, record);
  files_content_ = content;
}

std::unique_ptr<CheckpointFiles> SyncedFolder::open(const Record& record) {
  load_files(record);
  const fs::path weights = path_ / files_.weights_name;
  return std::make_unique<CheckpointFiles>(is_present(weights) ? weights : path_);
}

std::optional<Patch> SyncedFolder::changes(const Digest& base, const Version& version) {
  if (note().version != version || !open_weights(path_, files_.weights_name)) return std::nullopt;
  try {
    Patch patch = Patch::open(path_ / kChangesName);
    if (patch.codec() != Codec::kAbsolute || patch.base() != base ||
        patch.target() != version.digest)
      return std::nullopt;
    patch.verify();
    return patch;
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return std::nullopt;
  }
}

Synced SyncedFolder::update(RouteFinder& routes, const Record& wanted, uint64_t highest,
                            bool keep_changes) {
  load_files(wanted);
  const Note before = note();
  const std::unique_ptr<CheckpointFiles> old = open_weights(path_, files_.weights_name);
  std::optional<PendingFile> weights;
  const Holder holder = {
      before.version,
      [&]() -> std::optional<Digest> {
        return old ? std::optional(scan(*old, context_.execution())) : std::nullopt;
      },
      [&](const std::vector<Patch>& patches) {
        if (patches.front().base() && (!old || old->schema() != patches.front().tensors())) {
          throw BaseMismatch("they are missing, unreadable or have other tensors");
        }
        const PatchedSource patched(old.get(), patches);
        write_safetensors(patched, weights.emplace(path_ / files_.weights_name),
                          context_.execution());
        if (keep_changes && patches.front().base())
          write_patch_file(old.get(), patched, Codec::kAbsolute, path_ / kChangesName,
                           context_.execution());
      },
  };
  const Synced synced = catch_up(context_, routes, wanted.version, holder, guard_);

  write_side_files(files_.side_files, path_);
  if (weights) weights->replace();
  remove_shards(path_, files_.weights_name);
  for (const std::string& name : before.side_files) {
    if (is_side_file(name) && !files_.side_files.contains(name)) remove_file(path_ / name);
  }
  write_note(path_, wanted, highest, files_.side_files);
  return synced;
}

}  // namespace weightpulse
