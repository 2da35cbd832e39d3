#include "stream/subscribe/gguf_file.h"

#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"

namespace weightpulse {

fs::path state_folder_of(const fs::path& file) {
  return file.parent_path() / concat(".", file.filename().native(), ".weightpulse");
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

void GgufHolder::recover() {
  lock();
  const std::optional<Digest> written = open_old();
  const std::optional<Version> next = folder_.next_note().version;
  if (next && next->digest == written) folder_.end_writing();
}

void GgufHolder::attach(const Record& wanted, const std::optional<Version>& /*committed*/) {
  wanted_ = wanted;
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

void GgufHolder::stage(const std::vector<Patch>& patches) {
  const PatchedSource source(old_.get(), patches);
  if (!writing_.in_place || !is_present(first_)) {
    new_files_ = write_gguf_files(source, old_.get(), first_, execution());
    return;
  }
  // Never fall back to replacing the file: a server that has it mapped would keep the old weights.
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
  if (write_in_place_ || !new_files_.empty() || old_->is_unfinished()) writing_.before();
  for (PendingFile& file : new_files_) file.close();
  begin_writing(unknown, {{wanted_.stream, highest, wanted_.version}});
  if (write_in_place_) {
    write_in_place_();
  } else if (!new_files_.empty()) {
    replace_gguf_files(new_files_);
  } else if (old_->is_unfinished()) {
    mark_unfinished(*old_, false);
  }
  end_writing();
}

}  // namespace weightpulse
