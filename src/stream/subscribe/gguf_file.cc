#include "stream/subscribe/gguf_file.h"

#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"
#include "stream/subscribe/model_files.h"

namespace weightpulse {

fs::path state_folder_of(const fs::path& file) {
  return file.parent_path() / concat(".", file.filename().native(), ".weightpulse");
}

GgufHolder::~GgufHolder() {
  write_in_place_ = nullptr;
  std::error_code unless_empty;
  if (lock_) fs::remove(folder_.path(), unless_empty);
}

std::unique_ptr<CheckpointFiles> GgufHolder::open_weights() {
  try {
    auto files = std::make_unique<CheckpointFiles>(first_, CheckpointFiles::kEvenIfUnfinished);
    return files->is_gguf() ? std::move(files) : nullptr;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIoError) throw;
    return nullptr;
  }
}

std::vector<fs::path> GgufHolder::list_weights() {
  std::vector<fs::path> paths;
  for (const std::string& name : gguf_file_names(first_))
    paths.push_back(first_.parent_path() / name);
  std::erase_if(paths, std::not_fn(is_present));
  return paths;
}

std::optional<Holder::Note> GgufHolder::lock() {
  if (lock_) return note_;
  create_folders(first_.parent_path());
  lock_ = PathLock::take(first_.parent_path());
  create_folders(folder_.path());
  remove_pending_files(first_.parent_path());
  remove_pending_files(folder_.path());
  note_ = folder_.note();
  return note_;
}

void GgufHolder::recover() {
  lock();
  const std::optional<Digest> written = open_old();
  const std::optional<Version> next = folder_.next_note().version;
  if (next && next->digest == written) folder_.end_writing();
}

void GgufHolder::attach(const Record& wanted, const std::optional<Version>& /*committed*/) {
  wanted_ = wanted;
  fresh_.clear();
  open_old();
  if (old_ && is_schema_of(wanted, old_->schema())) return;
  const size_t count = count_gguf_files(read_schema(folder_.context(), wanted));
  if (count == 0) {
    throw InvalidArgument(concat(folder_.context().store().name(),
                                 " holds no GGUF model, so name a folder and not ", first_));
  }
  gguf_file_names(first_, count);
}

std::string GgufHolder::obstacle_to(const FilePlan& plan) const {
  if (!old_) return "it is not a whole GGUF model";
  if (!can_write_in_place(*old_)) return "it is a link, has another name or is read-only";
  const auto is_laid_out_alike = [](const FilePlan::WeightFile& a, const FilePlan::WeightFile& b) {
    return a.header.tensors == b.header.tensors && a.header.places == b.header.places;
  };
  if (std::ranges::equal(plan.files, old_->plan().files, is_laid_out_alike)) return "";
  return "the new version has other tensors or a header of another length";
}

void GgufHolder::prepare(const std::vector<Patch>& patches) {
  if (patches.front().base() && (!old_ || old_->schema() != patches.front().tensors()))
    throw BaseMismatch("they are missing, unreadable or have other tensors");
  write_in_place_ = nullptr;
  fresh_.clear();
  const PatchedSource source(old_.get(), patches);
  if (!writing_.in_place || !is_present(first_)) {
    fresh_ = write_gguf_files(source, old_.get(), first_, execution());
    return;
  }
  // A server that has the file mapped would go on with the old weights if it were replaced.
  if (const std::string obstacle = obstacle_to(plan_patched_gguf(source, first_, execution()));
      !obstacle.empty()) {
    source.prove(execution(), "verifying");  // Wrong weights or a wrong patch give a wrong plan.
    throw Conflict(
        concat(first_, " cannot be written in place, since ", obstacle,
               "; sync once without --in-place, and restart any server that has it open"));
  }
  prepare_journal(patches);
}

void GgufHolder::finish(const Synced& synced, uint64_t highest) {
  SetAside unknown;
  if (holds_unknown_model(synced)) {
    for (const fs::path& path : list_weights())
      (write_in_place_ ? unknown.copied : unknown.moved).push_back(path.filename());
  }
  if (write_in_place_ || !fresh_.empty() || old_->is_unfinished()) writing_.before();
  for (PendingFile& file : fresh_) file.close();
  check_unchanged();
  set_aside(folder_.context(), first_.parent_path(), unknown);
  folder_.begin_writing({{wanted_.stream, highest, wanted_.version}});
  if (write_in_place_) {
    write_in_place_();
  } else if (!fresh_.empty()) {
    replace_gguf_files(fresh_);
  } else if (old_->is_unfinished()) {
    mark_unfinished(*old_, false);
  }
  // A journal is left only if the files that it was for could not be read.
  if (is_present(folder_.journal_path())) remove_file(folder_.journal_path());
  folder_.end_writing();
}

}  // namespace weightpulse
