#include "stream/subscribe/gguf_file.h"

#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"

namespace weightpulse {

fs::path state_folder_of(const fs::path& file) {
  return file.parent_path() / concat(".", file.filename().native(), ".weightpulse");
}

GgufHolder::~GgufHolder() {
  journal_.reset();
  std::error_code unless_empty;
  if (lock_) fs::remove(state_.path(), unless_empty);
}

std::unique_ptr<CheckpointFiles> GgufHolder::open_files() const {
  try {
    auto files = std::make_unique<CheckpointFiles>(first_, CheckpointFiles::kEvenIfUnfinished);
    return files->is_gguf() ? std::move(files) : nullptr;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIoError) throw;
    return nullptr;
  }
}

std::optional<Holder::Note> GgufHolder::lock() {
  if (lock_) return note_;
  create_folders(first_.parent_path());
  lock_ = PathLock::take(first_.parent_path());
  create_folders(state_.path());
  remove_pending_files(first_.parent_path());
  remove_pending_files(state_.path());
  note_ = state_.note();
  if (!is_present(journal_path(state_.path()))) return note_;
  if (const std::unique_ptr<CheckpointFiles> files = open_files()) {
    finish_writing(*files, state_.path(), writing_, state_.context().execution());
    note_.version.reset();
  }
  return note_;
}

void GgufHolder::attach(const Record& wanted, const std::optional<Version>& /*committed*/) {
  wanted_ = wanted;
  journal_.reset();
  fresh_.clear();
  old_ = open_files();
  if (old_ && is_schema_of(wanted, old_->schema())) return;
  const size_t count = count_gguf_files(read_schema(state_.context(), wanted));
  if (count == 0) {
    throw InvalidArgument(concat(state_.context().store().name(),
                                 " holds no GGUF model, so name a folder and not ", first_));
  }
  gguf_file_names(first_, count);
}

std::optional<Digest> GgufHolder::measure() {
  return old_ ? std::optional(scan(*old_, state_.context().execution())) : std::nullopt;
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
  const Execution& execution = state_.context().execution();
  if (patches.front().base() && (!old_ || old_->schema() != patches.front().tensors()))
    throw BaseMismatch("they are missing, unreadable or have other tensors");
  journal_.reset();
  fresh_.clear();
  const PatchedSource source(old_.get(), patches);
  if (writing_.in_place) obstacle_ = obstacle_to(plan_patched_gguf(source, first_, execution));
  if (writing_.in_place && obstacle_.empty()) {
    journal_.emplace(write_changes(*old_, patches, journal_path(state_.path()), execution));
  } else {
    fresh_ = write_gguf_files(source, old_.get(), first_, execution);
  }
}

void GgufHolder::finish(const Synced& /*synced*/, uint64_t highest) {
  const StreamContext& context = state_.context();
  if (journal_ || !fresh_.empty()) writing_.before();
  if (journal_) {
    write_in_place(*old_, *journal_, context.execution());
  } else if (!fresh_.empty()) {
    if (writing_.in_place && is_present(first_)) {
      context.warn(concat(first_, " is replaced, not written in place, since ", obstacle_,
                          "; restart any server that has it mapped"));
    }
    replace_gguf_files(fresh_);
  } else if (old_->is_unfinished()) {
    mark_gguf(*old_, kGgufMagic);
  }
  if (is_present(journal_path(state_.path()))) remove_file(journal_path(state_.path()));
  state_.write_note({{wanted_.stream, highest, wanted_.version}});
}

}  // namespace weightpulse
