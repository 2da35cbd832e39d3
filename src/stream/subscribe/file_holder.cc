#include "stream/subscribe/file_holder.h"

#include "stream/fleet/lineage.h"
#include "stream/log/commit_log.h"

namespace weightpulse {

FileHolder::~FileHolder() {
  write_in_place_ = nullptr;
  new_files_.clear();
  std::error_code unless_empty;
  if (removes_empty_folder_) fs::remove(folder_.path(), unless_empty);
}

std::optional<Holder::Note> FileHolder::lock() {
  if (lock_) return note_;
  const bool is_new = !is_folder(model_folder_);
  create_folders(model_folder_);
  lock_ = PathLock::take(model_folder_);
  removes_empty_folder_ = is_new || folder_.path() != model_folder_;
  for (const fs::path& folder : std::set{model_folder_, folder_.path()}) {
    create_folders(folder);
    remove_pending_files(folder);
  }
  note_ = folder_.note();
  return note_;
}

void FileHolder::prepare(const std::vector<Patch>& patches) {
  if (patches.front().base() && (!old_ || old_->schema() != patches.front().tensors()))
    throw BaseMismatch("they are missing, unreadable or have other tensors");
  write_in_place_ = nullptr;
  new_files_.clear();
  stage(patches);
}

void FileHolder::begin_writing(const SetAside& aside, SyncedFolder::Note note) {
  if (note_.stream == note.stream) note.moves = note_.moves;
  if (wanted_.move != 0) note.moves[wanted_.tag] = wanted_.move;
  check_unchanged();
  set_aside(folder_.context(), model_folder_, aside);
  folder_.begin_writing(note);
}

void FileHolder::end_writing() {
  // A journal remains here only if the files that it belongs to could not be read.
  if (is_present(folder_.journal_path())) remove_file(folder_.journal_path());
  folder_.end_writing();
}

FileHolder::Stamps FileHolder::stamp_weights() {
  Stamps stamps;
  for (const fs::path& path : list_weights()) {
    std::error_code unresolved;
    const fs::path real = fs::canonical(path, unresolved);
    stamps[unresolved ? path : real] = stamp_of(path);
  }
  return stamps;
}

void FileHolder::check_unchanged() {
  Stamps now = stamp_weights();
  // When another folder replaces its hard link to a file, the file's link count falls and its
  // change time moves. Ignore that, since the content is the same.
  for (auto& [path, stamp] : now) {
    const auto before = stamps_.find(path);
    if (!stamp || before == stamps_.end() || !before->second) continue;
    if (stamp->links >= before->second->links) continue;
    stamp->links = before->second->links;
    stamp->touched = before->second->touched;
  }
  if (now == stamps_) return;
  const auto [before, after] = std::ranges::mismatch(stamps_, now);
  throw FilesChanged(before != stamps_.end() ? before->first : after->first);
}

std::optional<Digest> FileHolder::open_old() {
  const auto open = [&] {
    stamps_ = stamp_weights();
    old_ = open_weights();
  };
  write_in_place_ = nullptr;
  new_files_.clear();
  open();
  const fs::path journal = folder_.journal_path();
  if (!old_ || !is_present(journal)) return std::nullopt;
  const std::optional<Digest> target = unfinished_target(*old_, journal, execution());
  if (!target) {
    remove_file(journal);
    return std::nullopt;
  }
  writing_.before();
  check_unchanged();
  write_in_place(*old_, journal, execution());
  open();
  return target;
}

std::optional<Digest> FileHolder::measure() {
  measured_ = old_ ? std::optional(scan(*old_, execution())) : std::nullopt;
  has_found_damage_ = note_.version && measured_ != note_.version->digest;
  return measured_;
}

void FileHolder::prepare_journal(const std::vector<Patch>& patches) {
  const auto journal = std::make_shared<PendingFile>(
      write_changes(*old_, patches, folder_.journal_path(), execution()));
  write_in_place_ = [this, journal] {
    journal->replace();
    write_in_place(*old_, journal->path(), execution());
  };
}

bool FileHolder::holds_start() const {
  if (!note_.stream.empty() || !measured_ || folder_.use() == SyncedFolder::Use::kHostCopy)
    return false;
  return std::ranges::any_of(read_kept_records(folder_.context(), wanted_.stream, {1}),
                             [&](const Record& first) {
                               return !first.start_from.empty() && first.link.base == measured_;
                             });
}

bool FileHolder::holds_unknown_model(const Synced& synced) const {
  if (!new_files_.empty() && holds_start()) return true;
  if (!note_.stream.empty() || !synced.from_anchor) return false;
  if (!measured_) return true;
  // A route may start from an anchor merely to save bytes, so look for the measured digest.
  RouteFinder routes(folder_.context(), read_head(folder_.context()));
  return std::ranges::none_of(routes.read_all().records, [&](const auto& entry) {
    return entry.second && entry.second->version.digest == measured_;
  });
}

}  // namespace weightpulse
