#include "stream/subscribe/folder.h"

#include <set>

#include "base/text.h"
#include "checkpoint/config_check.h"
#include "checkpoint/gguf.h"
#include "stream/read/rebuilt.h"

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

/// Files may leave out a tensor only if they hold another with the same CRC, as tied tensors have.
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

std::unique_ptr<CheckpointFiles> FolderHolder::open_all() const {
  return std::make_unique<CheckpointFiles>(folder_.path(), folder_.weights_names(wanted_),
                                           CheckpointFiles::kEvenIfUnfinished);
}

std::unique_ptr<CheckpointFiles> FolderHolder::open_weights() {
  // A failure to download the names must not pass for damage to the files.
  folder_.weights_names(wanted_);
  std::unique_ptr<CheckpointFiles> files;
  is_foreign_ = false;
  try {
    files = open_all();
  } catch (const Error& error) {
    // A failed read does not show that a file is damaged, so replace it only if a sync wrote it.
    if (error.kind() == ErrorKind::kIoError && note_.stream.empty()) throw;
    return nullptr;
  }
  if (is_schema_of(wanted_, files->schema())) return files;
  // Accept any guess at the ties, since the digest has to prove the result.
  const auto any = [](const auto&... /*unused*/) { return true; };
  try {
    is_foreign_ = files->fit(read_schema(folder_.context(), wanted_), any, any);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
  }
  return files;
}

std::vector<fs::path> FolderHolder::list_weights() {
  std::vector<fs::path> paths;
  for (const std::string& name : loadable_files_of(folder_.path(), folder_.weights_names(wanted_)))
    paths.push_back(folder_.path() / name);
  return paths;
}

void FolderHolder::attach(const Record& wanted, const std::optional<Version>& /*committed*/) {
  wanted_ = wanted;
  std::set<std::string> subfolders;
  for (const std::string& name : folder_.weights_names(wanted_))
    subfolders.insert(subfolder_of(name));
  for (const auto& [name, bytes] : folder_.files(wanted_).side_files)
    subfolders.insert(subfolder_of(name));
  for (const std::string& subfolder : subfolders) tidy_subfolder(folder_.path(), subfolder);
  open_old();
  find_untrained();
}

void FolderHolder::find_untrained() {
  untrained_.reset();
  if (folder_.use() != Use::kModel || folder_.weights_names(wanted_).front() != kWeightsName ||
      !(wanted_.untrained || is_foreign_))
    return;
  untrained_.emplace(folder_, note_, wanted_, old_ ? open_all() : nullptr);
  if (old_ && is_foreign_ && untrained_->is_in_folder())
    is_foreign_ = open_all()->schema() != joined(old_->schema(), untrained_->tensors());
}

void FolderHolder::check_own_config(const SetAside& aside) const {
  if (folder_.use() == Use::kHostCopy || plan_.weights_names.front() != kWeightsName ||
      folder_.files(wanted_).side_files.contains(kConfigName) ||
      std::ranges::count(aside.moved, kConfigName) != 0 ||
      (wanted_.files && std::ranges::count(note_.side_files, kConfigName) != 0))
    return;
  Schema tensors;
  for (const FilePlan::WeightFile& file : plan_.files) {
    if (file.subfolder.empty()) std::ranges::copy(file.header.tensors, std::back_inserter(tensors));
  }
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  const SideFiles own = read_config(folder_.path());
  std::optional<std::string> fault = find_contradiction(own, tensors);
  if (!fault) fault = find_lossy_dtype(own, tensors);
  if (!fault) return;
  throw SchemaMismatch(concat(folder_.path() / kConfigName, " does not describe the weights of ",
                              folder_.context().store().name(), ": its ", *fault,
                              "; correct it, or have the trainer publish its config"));
}

void FolderHolder::stage(const std::vector<Patch>& patches) {
  const bool from_old = patches.front().base().has_value();
  const Index& index = patches.back().container().index();
  if (writing_.in_place && from_old && can_write_in_place(*old_) && !needs_rewriting() &&
      choose_omitted(index.schema, index.crcs, index.ties, true) == old_->omitted()) {
    prepare_journal(patches);
    return;
  }
  const PatchedSource source(old_.get(), patches);
  write(source, prover(source, old_.get(), execution()), index.crcs, index.ties, from_old);
}

/// The tied tensors that the files may leave out. A loader gives a missing tensor random values,
/// unless the loader ties that tensor itself.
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
  new_files_.clear();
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
  std::vector<ProvedSource> sources = {{source, prove}};
  if (published != nullptr && folder_.use() == Use::kAsPublished) {
    check_lists_all(*published, schema, crcs);
    plan_ = *published;
  } else {
    // A stream without side files does not say that it holds an adapter, so go by the folder.
    const bool stays_adapter = !wanted_.files && old_ && old_->schema() == schema &&
                               old_->plan().weights_names.front() == kAdapterWeightsName;
    const Schema untrained = untrained_ ? untrained_->tensors() : Schema();
    if (!untrained.empty()) sources.push_back(untrained_->proved(execution()));
    plan_ = plan_single_files(joined(schema, untrained),
                              stays_adapter ? old_->plan().weights_names : files.weights_names,
                              choose_omitted(schema, crcs, tied, from_old), published);
  }
  new_files_ = write_files(sources, plan_, [&](const std::string& name) {
    create_folders((folder_.path() / name).parent_path());
    return folder_.path() / name;
  });
}

bool FolderHolder::needs_rewriting() {
  if (old_->is_unfinished() || (untrained_ && !untrained_->is_in_folder())) return true;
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

bool FolderHolder::hides_tensors() {
  if (!old_ || !is_foreign_ || old_->path() != folder_.path()) return false;
  const std::unique_ptr<CheckpointFiles> all = open_all();
  const CheckpointFiles& whole = *all;
  const auto is_shown = [&](const TensorInfo& tensor) {
    return find_tensor(old_->schema(), tensor.name) ||
           (untrained_ && find_tensor(untrained_->tensors(), tensor.name));
  };
  if (std::ranges::all_of(whole.schema(), is_shown)) return false;
  // A hidden tensor is no loss if it equals a shown tensor, as a tied tensor does.
  const std::vector<uint64_t> crcs = scan_crcs(whole, execution());
  std::set<uint64_t> hidden(crcs.begin(), crcs.end());
  for (size_t t = 0; t < crcs.size(); ++t) {
    if (is_shown(whole.schema()[t])) hidden.erase(crcs[t]);
  }
  return !hidden.empty();
}

SetAside FolderHolder::choose_set_aside(const Synced& synced) {
  const fs::path& folder = folder_.path();
  const bool is_first = note_.stream.empty();
  const bool loses_untrained = untrained_ && untrained_->displaces_any();
  const bool is_unknown =
      loses_untrained || holds_unknown_model(synced) || (is_first && hides_tensors());
  const bool is_model = folder_.use() != Use::kHostCopy;

  std::vector<std::string> weights_names = plan_.weights_names;
  std::ranges::copy(note_.weights_names, std::back_inserter(weights_names));
  std::set<std::string> replaced;  // The files that `replace_model` overwrites or removes.
  std::ranges::copy(weight_files_of(folder, weights_names),
                    std::inserter(replaced, replaced.end()));
  std::ranges::copy(plan_.names(), std::inserter(replaced, replaced.end()));
  std::vector<std::string> own;  // The files that are known to belong to the stream.
  if (!is_unknown && old_ && old_->path() == folder) own = old_->plan().names();
  if (!loses_untrained) std::ranges::copy(note_.weights_names, std::back_inserter(own));
  // A sync that was cut short, or damage, may have left shards that `old_` does not have.
  const bool owns_all_replaced = !is_first && (!note_.version || !old_);
  // A file that stays may be only a symbolic or hard link to another file in the folder.
  const auto stays_in_use = [&](const std::string& name) {
    const std::optional<FileStamp> stamp = stamp_of(folder / name);
    return new_files_.empty() && stamp &&
           std::ranges::count(old_->stamps(), stamp->identity, &FileStamp::identity) != 0;
  };

  SetAside aside;
  for (const std::string& name : loadable_files_of(folder, plan_.weights_names)) {
    const bool would_be_lost = !owns_all_replaced && std::ranges::count(own, name) == 0;
    if (replaced.contains(name) ? would_be_lost : is_model && !stays_in_use(name))
      aside.moved.push_back(name);
  }
  if (is_first) add_own_side_files(aside, is_unknown && !aside.moved.empty());

  const SideFiles& coming = folder_.files(wanted_).side_files;
  std::vector<std::string> outranking = list_outranking_templates(folder, coming);
  // With an adapter's config in the folder, a loader looks for an adapter first.
  if (plan_.weights_names.front() != kAdapterWeightsName && !coming.contains(kAdapterConfigName) &&
      is_present(folder / kAdapterConfigName))
    outranking.emplace_back(kAdapterConfigName);
  for (const std::string& name : outranking) {
    // `replace_model` removes the files that an earlier sync wrote.
    if (!is_model || std::ranges::count(note_.side_files, name) != 0) continue;
    std::erase(aside.copied, name);
    std::erase(aside.moved, name);
    aside.moved.push_back(name);
  }
  if (!is_first && !loses_untrained) refuse_returning_files(folder, aside.moved);
  return aside;
}

void FolderHolder::add_own_side_files(SetAside& aside, bool keeps_model) {
  const fs::path& folder = folder_.path();
  const SideFiles& coming = folder_.files(wanted_).side_files;
  if (!keeps_model) {
    for (const auto& [name, bytes] : coming) {
      if (is_present(folder / name) && !has_content(folder / name, bytes))
        aside.copied.push_back(name);
    }
    return;
  }
  std::set<std::string> subfolders;
  for (const std::string& name : plan_.weights_names) subfolders.insert(subfolder_of(name));
  for (const auto& [name, bytes] : coming) subfolders.insert(subfolder_of(name));
  subfolders.erase("");
  // Another fine-tune's tokenizer also serves the stream's model, so it stays in both places.
  const bool is_unrelated =
      holds_unrelated_model(folder, plan_.weights_names, tensors_listed(plan_));
  for (const std::string& name : list_side_files(folder, {subfolders.begin(), subfolders.end()})) {
    if (is_unrelated && !coming.contains(name)) {
      aside.moved.insert(aside.moved.begin(), name);
    } else {
      aside.copied.push_back(name);
    }
  }
}

void FolderHolder::finish(const Synced& synced, uint64_t highest) {
  // Only files that are replaced can be set aside.
  if (new_files_.empty() && (needs_rewriting() || (!writing_.in_place && holds_start()))) {
    const Prove prove = [&](const CellWriter& write_cell) {
      const auto visit = [&](const Cell& cell, ByteView bytes) {
        write_cell(cell, bytes, old_.get());
      };
      check_rebuilt(scan(*old_, execution(), "writing", visit), wanted_.version);
    };
    write(*old_, prove, scan_crcs(*old_, execution()), old_->ties(), true);
  }
  if (new_files_.empty()) plan_ = old_->plan();
  const SetAside aside = choose_set_aside(synced);
  check_own_config(aside);

  const SideFiles& side_files = folder_.files(wanted_).side_files;
  SyncedFolder::Note note = {{wanted_.stream, highest, wanted_.version}, {}, plan_.weights_names};
  // A version that has no side files at all keeps the side files of earlier versions.
  std::set<std::string> names;
  if (!wanted_.files) names.insert(note_.side_files.begin(), note_.side_files.end());
  for (const auto& [name, bytes] : side_files) names.insert(name);
  note.side_files.assign(names.begin(), names.end());
  for (const TensorInfo& tensor : untrained_ ? untrained_->tensors() : Schema())
    note.untrained.insert(tensor.name);

  if (write_in_place_ || !new_files_.empty() || !aside.empty() || note_.version != wanted_.version)
    writing_.before();
  check_unchanged();
  replace_model(folder_.path(),
                {.begin = [&] { begin_writing(aside, note); },
                 .weights = new_files_,
                 .write_in_place = std::exchange(write_in_place_, nullptr),
                 .plan = plan_,
                 .side_files = side_files,
                 .old_weights_names = note_.weights_names,
                 .old_side_files = wanted_.files ? note_.side_files : std::vector<std::string>()});
  end_writing();
}

}  // namespace weightpulse
