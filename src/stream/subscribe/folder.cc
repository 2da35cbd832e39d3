#include "stream/subscribe/folder.h"

#include <set>

#include "base/text.h"
#include "checkpoint/gguf.h"
#include "stream/read/rebuilt.h"
#include "stream/subscribe/model_files.h"

namespace weightpulse {
namespace {

using Use = SyncedFolder::Use;

std::set<std::string> tensors_listed(const FilePlan& plan) {
  std::set<std::string> names;
  for (const FilePlan::WeightFile& file : plan.files) {
    for (const TensorInfo& tensor : file.header.tensors) names.insert(file.subfolder + tensor.name);
  }
  return names;
}

/// Files may leave out a tensor only if they hold its twin.
void check_lists_all(const FilePlan& plan, const Schema& schema,
                     const std::vector<uint64_t>& crcs) {
  const std::set<std::string> listed = tensors_listed(plan);
  std::set<uint64_t> held;
  for (size_t t = 0; t < schema.size(); ++t) {
    if (listed.contains(schema[t].name)) held.insert(crcs[t]);
  }
  for (size_t t = 0; t < schema.size(); ++t) {
    if (!held.contains(crcs[t]))
      throw SchemaMismatch(concat("the published files lack tensor ", quote(schema[t].name)));
  }
}

}  // namespace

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

std::unique_ptr<CheckpointFiles> FolderHolder::open_weights() {
  const std::vector<std::string>& names = folder_.weights_names(wanted_);
  std::unique_ptr<CheckpointFiles> files;
  is_foreign_ = false;
  try {
    files = std::make_unique<CheckpointFiles>(folder_.path(), names);
  } catch (const Error&) {
    return nullptr;
  }
  if (is_schema_of(wanted_, files->schema())) return files;
  // Any guess will do here, since the digest has to prove it.
  const auto any = [](const auto&... /*unused*/) { return true; };
  try {
    is_foreign_ = files->fit(read_schema(folder_.context(), wanted_), any, any);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
  }
  return files;
}

void FolderHolder::attach(const Record& wanted, const std::optional<Version>& /*committed*/) {
  wanted_ = wanted;
  journal_.reset();
  weights_.clear();
  std::set<std::string> subfolders;
  for (const std::string& name : folder_.weights_names(wanted_))
    subfolders.insert(subfolder_of(name));
  for (const auto& [name, bytes] : folder_.files(wanted_).side_files)
    subfolders.insert(subfolder_of(name));
  for (const std::string& subfolder : subfolders) tidy_subfolder(folder_.path(), subfolder);
  old_ = open_weights();
  if (old_) finish_writing(*old_, folder_.path(), writing_, folder_.context().execution());
}

std::optional<Digest> FolderHolder::measure() {
  return old_ ? std::optional(scan(*old_, folder_.context().execution())) : std::nullopt;
}

void FolderHolder::prepare(const std::vector<Patch>& patches) {
  const bool from_old = patches.front().base().has_value();
  if (from_old && (!old_ || old_->schema() != patches.front().tensors()))
    throw BaseMismatch("they are missing, unreadable or have other tensors");
  const Index& index = patches.back().container().index();
  journal_.reset();
  if (writing_.in_place && from_old && can_write_in_place(*old_) && !needs_rewriting() &&
      choose_omitted(index.schema, index.crcs, index.ties, true) == old_->omitted()) {
    journal_.emplace(
        write_changes(*old_, patches, journal_path(folder_.path()), folder_.context().execution()));
    return;
  }
  const PatchedSource source(old_.get(), patches);
  write(source, prover(source, old_.get(), folder_.context().execution()), index.crcs, index.ties,
        from_old);
}

/// A loader gives a tensor that it does not find random values, unless it ties that itself.
Omitted FolderHolder::choose_omitted(const Schema& schema, const std::vector<uint64_t>& crcs,
                                     const Ties& tied, bool from_old) {
  const std::optional<bool> ties = ties_head(folder_.files(wanted_).side_files);
  Omitted omitted = from_old ? old_->omitted() : Omitted();
  for (size_t t = 0; t < schema.size(); ++t) {
    if (tied[t] == t || ties != true) continue;
    const std::string& first = schema[tied[t]].name;
    if (is_head(first) != is_head(schema[t].name))
      omitted.insert(is_head(first) ? std::pair(first, schema[t].name)
                                    : std::pair(schema[t].name, first));
  }
  const FilePlan* published = folder_.published(wanted_);
  const std::set<std::string> listed = published != nullptr && !omitted.empty()
                                           ? tensors_listed(*published)
                                           : std::set<std::string>();
  const Omitted all = omitted;
  std::erase_if(omitted, [&](const auto& tie) {
    const auto& [name, kept] = tie;
    return ties == false || listed.contains(name) || all.contains(kept) ||
           crcs[*find_tensor(schema, name)] != crcs[*find_tensor(schema, kept)];
  });
  return omitted;
}

void FolderHolder::write(const Source& source, const Prove& prove,
                         const std::vector<uint64_t>& crcs, const Ties& tied, bool from_old) {
  weights_.clear();
  const Schema& schema = source.schema();
  const FolderFiles& files = folder_.files(wanted_);
  if (count_gguf_files(schema) != 0) {
    throw InvalidArgument(concat(folder_.context().store().name(),
                                 " holds a GGUF model, so name a file that ends in .gguf"));
  }
  if (folder_.use() == Use::kModel && !wanted_.headers &&
      is_wrapped_by_peft(files.side_files, schema)) {
    throw InvalidArgument(concat(
        folder_.context().store().name(),
        " holds the tensors of a live PeftModel, so a folder of them would load as a random model; "
        R"(publish to a new stream with peft="merged" or peft="adapter")"));
  }
  const FilePlan* published = folder_.published(wanted_);
  if (published != nullptr && folder_.use() == Use::kAsPublished) {
    check_lists_all(*published, schema, crcs);
    plan_ = *published;
  } else {
    plan_ = plan_single_files(schema, files.weights_names,
                              choose_omitted(schema, crcs, tied, from_old), published);
  }
  weights_ = write_files(source, prove, plan_, [&](const std::string& name) {
    create_folders((folder_.path() / name).parent_path());
    return folder_.path() / name;
  });
  if (!note_.version) new_tensors_ = schema;
}

bool FolderHolder::needs_rewriting() {
  const FilePlan& held = old_->plan();
  const FilePlan* published = folder_.published(wanted_);
  if (published != nullptr && folder_.use() == Use::kAsPublished) {
    return held.indexes != published->indexes ||
           !std::ranges::equal(held.files, published->files, [](const auto& a, const auto& b) {
             return a.name == b.name && a.header.raw == b.header.raw;
           });
  }
  const FolderFiles& files = folder_.files(wanted_);
  const auto lacks_metadata = [&](const std::string& name) {
    return published != nullptr && !std::ranges::includes(held.metadata(subfolder_of(name)),
                                                          published->metadata(subfolder_of(name)));
  };
  return is_foreign_ || (wanted_.files && held.weights_names != files.weights_names) ||
         std::ranges::any_of(files.weights_names, lacks_metadata) ||
         (!old_->omitted().empty() && ties_head(files.side_files) == false) ||
         (folder_.use() == Use::kModel && !wanted_.headers &&
          is_wrapped_by_peft(files.side_files, old_->schema()));
}

void FolderHolder::finish(const Synced& /*synced*/, uint64_t highest) {
  const StreamContext& context = folder_.context();
  if (weights_.empty() && needs_rewriting()) {
    const Prove prove = [&](const CellWriter& write_cell) {
      const auto visit = [&](const Cell& cell, ByteView bytes) {
        write_cell(cell, bytes, old_.get());
      };
      check_rebuilt(scan(*old_, context.execution(), "writing", visit), wanted_.version);
    };
    write(*old_, prove, scan_crcs(*old_, context.execution()), old_->ties(), true);
  }
  if (weights_.empty()) plan_ = old_->plan();
  if (!note_.version && !weights_.empty())
    move_aside_unrelated(context, folder_.path(), plan_.weights_names, new_tensors_);

  const SideFiles& side_files = folder_.files(wanted_).side_files;
  SyncedFolder::Note note = {{wanted_.stream, highest, wanted_.version}, {}, plan_.weights_names};
  // A version that has no side files at all leaves the earlier ones.
  if (!wanted_.files) note.side_files = note_.side_files;
  for (const auto& [name, bytes] : side_files) note.side_files.push_back(name);
  if (journal_ || !weights_.empty() || note_.version != wanted_.version) writing_.before();
  std::function<void()> patch;
  if (journal_) patch = [&] { write_in_place(*old_, *journal_, context.execution()); };
  replace_model(folder_.path(),
                {.weights = weights_,
                 .write_in_place = patch,
                 .plan = plan_,
                 .side_files = side_files,
                 .old_weights_names = note_.weights_names,
                 .old_side_files = wanted_.files ? note_.side_files : std::vector<std::string>()});
  // One is left only if the files that it was for could not be read.
  if (is_present(journal_path(folder_.path()))) remove_file(journal_path(folder_.path()));
  folder_.write_note(note);
  if (folder_.use() != Use::kHostCopy)
    warn_of_stale_files(context, folder_.path(), plan_, side_files);
}

}  // namespace weightpulse
