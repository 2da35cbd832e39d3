#include "stream/subscribe/file_holder.h"

#include "stream/log/commit_log.h"

namespace weightpulse {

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
  // A folder that shared a file by a hard link touches it as it replaces its own link.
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

bool FileHolder::holds_unknown_model(const Synced& synced) const {
  if (!note_.stream.empty() || !synced.from_anchor) return false;
  if (!measured_) return true;
  // A route may start from an anchor only because that is cheaper.
  RouteFinder routes(folder_.context(), read_head(folder_.context()));
  return std::ranges::none_of(routes.read_all().records, [&](const auto& entry) {
    return entry.second && entry.second->version.digest == measured_;
  });
}

}  // namespace weightpulse
