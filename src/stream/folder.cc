#include <weightpulse/subscriber.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/writer.h"
#include "stream/attachments.h"
#include "stream/catch_up.h"
#include "stream/forever.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::string_view kNoteName = ".weightpulse.json";

/// What a folder remembers between runs. It is a hint and a guard against rollback; the weights
/// themselves are always proved.
struct Note {
  std::string stream;
  uint64_t highest = 0;
  std::optional<Version> version;
  std::vector<std::string> side_files;
};

Note read_note(const fs::path& folder, const Ledger& ledger) {
  const fs::path path = folder / kNoteName;
  if (!is_present(path)) return {};
  try {
    const json in = json::parse(read_file(path, 16 << 20));
    Version version = {in.at("sequence"), {}, in.at("step"), in.at("time")};
    Bytes digest = from_hex(in.at("digest").get<std::string>()).value_or(Bytes());
    digest.resize(version.digest.bytes.size());
    std::ranges::copy(digest, version.digest.bytes.begin());
    return {in.at("stream"), in.at("highest"), version, in.at("files")};
  } catch (const json::exception&) {
    ledger.warn(concat(path, " is damaged; going by the weights alone"));
    return {};
  }
}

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

class FolderFollower {
 public:
  FolderFollower(const std::shared_ptr<Store>& store, const fs::path& folder,
                 const SubscriberOptions& options)
      : ledger_(store, options.stream), tracker_(ledger_, options.max_age), folder_(folder) {
    if (folder.empty()) throw InvalidArgument("the path of the folder is empty");
    if (is_present(folder) && !is_folder(folder))
      throw InvalidArgument(concat(folder, " is a file; name a folder"));
    const Note note = read_note(folder_, ledger_);
    tracker_.resume(note.stream, note.highest,
                    concat("delete ", folder_ / kNoteName, " to follow it"));
  }

  const Ledger& ledger() const { return ledger_; }
  Tracker& tracker() { return tracker_; }

  Synced sync(const Record& head, std::optional<int64_t> step) {
    const bool is_new = !is_folder(folder_);
    create_folders(folder_);
    try {
      const File lock = File::lock_folder(folder_);
      remove_pending_files(folder_);
      const Note note = read_note(folder_, ledger_);
      // Another process may have gone further while we waited for the lock.
      const Record newest =
          note.highest > head.version.sequence ? tracker_.current(Seconds(0)) : head;
      Synced synced;
      reach(ledger_, tracker_, newest, step, [&](Navigator& navigator, const Record& wanted) {
        synced = update(navigator, wanted, note);
      });
      return synced;
    } catch (...) {
      std::error_code unless_empty;
      if (is_new) fs::remove(folder_, unless_empty);
      throw;
    }
  }

 private:
  Synced update(Navigator& navigator, const Record& wanted, const Note& note) {
    if (const std::string content = wanted.files ? wanted.files->content : "";
        content != files_content_) {
      files_ = read_folder_files(ledger_, wanted);
      files_content_ = content;
    }
    const std::unique_ptr<CheckpointFiles> old = open_weights(folder_, files_.weights_name);
    std::optional<PendingFile> weights;
    const Holder holder = {
        note.version,
        [&]() -> std::optional<Digest> {
          return old ? std::optional(scan(*old, ledger_.execution())) : std::nullopt;
        },
        [&](const std::vector<Patch>& patches) {
          if (patches.front().base() && (!old || old->schema() != patches.front().tensors())) {
            throw BaseMismatch("they are missing, unreadable or have other tensors");
          }
          write_safetensors(PatchedSource(old.get(), patches),
                            weights.emplace(folder_ / files_.weights_name), ledger_.execution());
        },
    };
    const Synced synced = catch_up(ledger_, navigator, wanted.version, holder, guard_);

    write_side_files(files_.side_files, folder_);
    if (weights) weights->replace();
    remove_shards(folder_, files_.weights_name);
    for (const std::string& name : note.side_files) {
      if (is_side_file(name) && !files_.side_files.contains(name)) remove_file(folder_ / name);
    }
    write_note(folder_, wanted, std::max(note.highest, tracker_.highest()), files_.side_files);
    return synced;
  }

  Ledger ledger_;
  Tracker tracker_;
  fs::path folder_;
  RepairGuard guard_;
  FolderFiles files_;
  std::string files_content_;
};

}  // namespace

Synced sync(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, std::optional<int64_t> step) {
  FolderFollower follower(store, folder, options);
  return follower.sync(follower.tracker().current(Seconds(0)), step);
}

void follow(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, const Hooks& hooks,
            const std::function<void(const Synced&)>& synced) {
  FolderFollower follower(store, folder, options);
  uint64_t after = 0;
  std::optional<Version> unannounced;
  repeat_forever(follower.ledger(), [&] {
    if (const auto head =
            follower.tracker().wait(after, unannounced ? Seconds(0) : Tracker::kRound)) {
      const Synced result = follower.sync(*head, std::nullopt);
      after = result.version.sequence;
      unannounced = result.version;
      if (synced) synced(result);
    }
    if (unannounced) run_hooks(hooks, folder, *unannounced);
    unannounced.reset();
  });
}

}  // namespace weightpulse
