#include "checkpoint/files.h"

#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::string_view kIndexEnding = ".safetensors.index.json";

bool is_training_state(std::string_view name) {
  return name.starts_with("optimizer") || name.starts_with("scheduler") ||
         name.starts_with("rng_state");
}

bool is_other_weights(const fs::path& name) {
  constexpr std::array<std::string_view, 6> kEndings = {".bin", ".ckpt", ".gguf",
                                                        ".h5",  ".pt",   ".pth"};
  return name != "training_args.bin" &&
         std::ranges::count(kEndings, name.extension().native()) != 0;
}

/// The file or index that a loader would take from `folder`. Empty if it holds no weights.
std::string choose_weights(const fs::path& folder) {
  std::vector<std::string> indexes;
  std::vector<std::string> singles;
  std::string other;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with('.') || is_training_state(name)) continue;
    if (name.ends_with(kIndexEnding)) indexes.push_back(name);
    if (name.ends_with(".safetensors")) singles.push_back(name);
    if (is_other_weights(name)) other = name;
  }
  // The usual names win, in the order in which their loaders try them.
  for (std::string usual : {kWeightsName, kDiffusionWeightsName}) {
    if (std::ranges::count(singles, usual) != 0) return usual;
    if (std::ranges::count(indexes, usual + ".index.json") != 0) return usual + ".index.json";
  }
  const std::vector<std::string>& candidates = indexes.empty() ? singles : indexes;
  if (candidates.empty() && !other.empty()) {
    // The safetensors reader throws a more exact error if it recognises the file's format.
    read_safetensors_header(File::open(folder / other), concat(folder / other));
    throw UnsupportedFormat(concat(folder, " holds ", quote(other),
                                   "; give it the ending .safetensors, or name that file"));
  }
  if (candidates.empty()) return "";
  if (candidates.size() > 1) {
    throw InvalidArgument(concat(folder, " holds both ", quote(candidates[0]), " and ",
                                 quote(candidates[1]), " but no model", kIndexEnding,
                                 "; add that index, or name one file"));
  }
  if (indexes.empty() && singles[0].find("-of-0") != std::string::npos &&
      singles[0].find("-of-00001.") == std::string::npos) {
    throw NotFound(concat(folder, " holds the shard ", quote(singles[0]),
                          " but not the others or their index"));
  }
  return candidates[0];
}

}  // namespace

std::string subfolder_of(const std::string& name) { return name.substr(0, name.rfind('/') + 1); }

bool has_weights(const fs::path& folder) { return !choose_weights(folder).empty(); }

std::vector<std::string> list_other_weights(const fs::path& folder, const std::string& subfolder,
                                            const std::vector<std::string>& in_use) {
  std::vector<std::string> others;
  for (const std::string& name : list_folder(folder / subfolder)) {
    const bool is_for_loader =
        name.ends_with(".safetensors") || name.ends_with(kIndexEnding) ||
        (is_other_weights(name) &&
         (name.find("model") != std::string::npos || name.starts_with("consolidated")));
    if (is_for_loader && !name.starts_with('.') && !is_training_state(name) &&
        std::ranges::count(in_use, subfolder + name) == 0)
      others.push_back(subfolder + name);
  }
  return others;
}

std::vector<std::string> FilePlan::names() const {
  std::vector<std::string> all;
  all.reserve(files.size() + indexes.size());
  for (const WeightFile& file : files) all.push_back(file.name);
  for (const auto& [name, bytes] : indexes) all.push_back(name);
  return all;
}

Metadata FilePlan::metadata(const std::string& subfolder) const {
  Metadata all;
  for (const WeightFile& file : files) {
    if (file.subfolder == subfolder)
      all.insert(file.header.metadata.begin(), file.header.metadata.end());
  }
  all.erase(kOmittedKey);
  return all;
}

FilesChanged::FilesChanged(const fs::path& path)
    : IoError(concat("something else changed ", path, " while it was in use; try again")) {}

CheckpointFiles::CheckpointFiles(const fs::path& path, Accept accept)
    : path_(path), accept_(accept), is_folder_(weightpulse::is_folder(path)) {
  if (is_folder_) {
    try {
      add_model("");
    } catch (const InvalidArgument&) {
      // A pipeline's folder often holds several single-file copies of the pipeline, which are
      // ignored.
      if (!is_present(path / kPipelineConfigName)) throw;
    }
    const size_t top_tensors = held_.size();
    try {
      subfolders_ = list_subfolders(path);
      for (const std::string& subfolder : subfolders_) add_model(subfolder);
    } catch (const Error&) {
      // A patch or stream of only the top folder's weights needs no subfolder, so the error is kept
      // for `check_whole`.
      if (top_tensors == 0) throw;
      fault_ = std::current_exception();
    }
    if (files_.empty()) throw NotFound(concat(path_, " holds no safetensors file"));
  } else if (path.native().ends_with(kIndexEnding)) {
    throw InvalidArgument(concat(path, " is an index of shards; name its folder instead"));
  } else if (File file = File::open(path); is_meant_as_gguf(file)) {
    add_gguf(std::move(file));
  } else {
    add_single(path, path.filename(), "");
  }
  check_finished();
  add_noted_ties();
}

CheckpointFiles::CheckpointFiles(const fs::path& folder,
                                 const std::vector<std::string>& weights_names, Accept accept)
    : path_(folder), accept_(accept), is_folder_(true) {
  for (const std::string& name : weights_names) {
    if (is_present(folder / name)) {
      add_single(folder / name, name, subfolder_of(name));
    } else if (is_present(folder / (name + ".index.json"))) {
      follow_index(name + ".index.json", subfolder_of(name));
    } else {
      add_model(subfolder_of(name));
    }
  }
  if (files_.empty()) throw NotFound(concat(path_, " holds no safetensors file"));
  check_finished();
  add_noted_ties();
}

bool CheckpointFiles::is_unfinished() const {
  return std::ranges::any_of(plan_.files,
                             [](const auto& file) { return file.header.is_unfinished; });
}

void CheckpointFiles::check_finished() const {
  if (accept_ == kEvenIfUnfinished) return;
  // A model in one file is replaced by one rename, but the models of subfolders come one by one.
  const bool may_be_partial = has_subfolders() && is_present(path_ / kNextNoteName);
  if (is_unfinished() || may_be_partial || is_present(path_ / kJournalName))
    throw_unfinished(path_);
}

void CheckpointFiles::check_unwritten(size_t number) const {
  if (accept_ == kEvenIfUnfinished) return;
  const FileStamp now = files_[number].stamp();
  if (now.written != stamps_[number].written || now.size != stamps_[number].size)
    throw FilesChanged(files_[number].path());
}

void CheckpointFiles::check_whole() const {
  if (fault_) std::rethrow_exception(fault_);
}

std::unique_ptr<CheckpointFiles> CheckpointFiles::top_only() const {
  const std::string& name = plan_.weights_names.front();
  if (!subfolder_of(name).empty()) return nullptr;
  return is_folder_ ? std::make_unique<CheckpointFiles>(path_, std::vector{name})
                    : std::make_unique<CheckpointFiles>(path_);
}

std::unique_ptr<Source::Reader> CheckpointFiles::reader() const {
  return std::make_unique<CopyingReader>(
      [this](const Cell& cell, MutableByteView out) { read(cell.tensor, cell.offset, out); });
}

void CheckpointFiles::read(size_t tensor, uint64_t offset, MutableByteView out) const {
  const auto [file, place] = place_of(tensor);
  place.read(files_[file], offset, out);
  check_unwritten(file);
}

const File& CheckpointFiles::keep_open(File file) {
  stamps_.push_back(file.stamp());
  return files_.emplace_back(std::move(file));
}

void CheckpointFiles::add_file(const fs::path& path, const std::string& name,
                               const std::string& subfolder) {
  const File& file = keep_open(File::open(path));
  plan_.files.push_back({name, subfolder, read_safetensors_header(file, concat(path))});
}

void CheckpointFiles::add_single(const fs::path& path, const std::string& name,
                                 const std::string& subfolder) {
  add_file(path, name, subfolder);
  plan_.weights_names.push_back(name);
  hold_last_file();
}

void CheckpointFiles::hold_last_file() {
  const auto& [name, subfolder, header] = plan_.files.back();
  for (size_t t = 0; t < header.tensors.size(); ++t) {
    held_.push_back({header.tensors[t], files_.size() - 1, t});
    held_.back().tensor.name.insert(0, subfolder);
  }
}

void CheckpointFiles::add_gguf(File first) {
  is_gguf_ = true;
  GgufHeader header = read_gguf_header(keep_open(std::move(first)), 1, concat(path_));
  const uint64_t count = header.split_count;
  if (count > kMaxSplit || header.split_number > count)
    throw CorruptData(concat(path_, " claims to be file ", header.split_number, " of ", count));
  if (header.split_number != 1) {
    throw InvalidArgument(concat(path_, " is file ", header.split_number, " of ", count,
                                 " of a split model; name the first"));
  }
  for (const std::string& name : gguf_file_names(path_, count)) {
    if (const fs::path path = path_.parent_path() / name; !plan_.files.empty()) {
      keep_open(File::open(path));
      header = read_gguf_header(files_.back(), files_.size(), concat(path));
      if (header.split_count != count || header.split_number != files_.size() ||
          header.file.is_unfinished)
        throw CorruptData(concat(path, " is not file ", files_.size(), " of ", count));
    }
    plan_.files.push_back({name, "", std::exchange(header.file, {})});
    hold_last_file();
  }
  plan_.weights_names = {plan_.files.front().name};
}

void CheckpointFiles::follow_index(const std::string& name, const std::string& subfolder) {
  const std::map<std::string, std::string> shards = read_weight_map(path_ / name);
  plan_.weights_names.push_back(name.substr(0, name.rfind(".index.json")));
  plan_.indexes[name] = read_file(path_ / name, kMaxIndexBytes);
  std::map<std::string, size_t> opened;
  for (const auto& [tensor, shard_name] : shards) {
    const auto [shard, is_new] = opened.try_emplace(shard_name, files_.size());
    if (is_new) add_file(path_ / subfolder / shard_name, subfolder + shard_name, subfolder);
    const FileHeader& header = plan_.files[shard->second].header;
    const std::optional<size_t> t = find_tensor(header.tensors, tensor);
    if (!t) {
      throw CorruptData(concat(path_ / name, " puts tensor ", quote(tensor), " in ",
                               quote(shard_name), ", which does not hold it"));
    }
    held_.push_back({header.tensors[*t], shard->second, *t});
    held_.back().tensor.name.insert(0, subfolder);
  }
  // Loaders read whole shards, so leaving out an unlisted tensor would lose part of the model.
  for (const auto& [shard_name, shard] : opened) {
    for (const TensorInfo& tensor : plan_.files[shard].header.tensors) {
      if (shards.contains(tensor.name)) continue;
      throw CorruptData(concat(files_[shard].path(), " holds tensor ", quote(tensor.name),
                               ", which ", quote(name), " does not list"));
    }
  }
}

void CheckpointFiles::add_model(const std::string& subfolder) {
  const std::string name = choose_weights(subfolder.empty() ? path_ : path_ / subfolder);
  if (name.ends_with(kIndexEnding)) {
    follow_index(subfolder + name, subfolder);
  } else if (!name.empty()) {
    add_single(path_ / subfolder / name, subfolder + name, subfolder);
  }
}

void CheckpointFiles::add_noted_ties() {
  Omitted noted;
  for (const FilePlan::WeightFile& file : plan_.files) {
    const auto found = file.header.metadata.find(kOmittedKey);
    if (found == file.header.metadata.end() || is_nested_too_deeply(found->second)) continue;
    const json ties = json::parse(found->second, nullptr, false);
    for (const auto& tie : ties.items()) {
      if (ties.is_object() && tie.value().is_string())
        noted[file.subfolder + tie.key()] = file.subfolder + tie.value().get<std::string>();
    }
  }
  settle(noted);
}

void CheckpointFiles::settle(const Omitted& more) {
  const auto name_of = [](const Held& held) -> auto& { return held.tensor.name; };
  if (!std::ranges::is_sorted(held_, {}, name_of)) std::ranges::sort(held_, {}, name_of);
  std::vector<Held> tied;
  for (const auto& [name, kept] : more) {
    const auto found = std::ranges::equal_range(held_, kept, {}, name_of);
    if (found.empty() || std::ranges::binary_search(held_, name, {}, name_of)) continue;
    check_name(name);
    tied.emplace_back(found.front()).tensor.name = name;
    omitted_[name] = kept;
  }
  const auto first_tied = held_.insert(held_.end(), tied.begin(), tied.end());
  std::ranges::inplace_merge(held_, first_tied, {}, name_of);
  if (const auto twice = std::ranges::adjacent_find(held_, {}, name_of); twice != held_.end())
    throw CorruptData(concat(path_, " holds tensor ", quote(name_of(*twice)), " twice"));

  schema_.clear();
  for (const Held& held : held_) schema_.push_back(held.tensor);
  check_limits(schema_);
  std::vector<size_t> kept = no_ties(schema_.size());
  for (const auto& [name, partner] : omitted_) {
    const size_t t = *find_tensor(schema_, name);
    kept[t] = find_tensor(schema_, partner).value_or(t);
  }
  ties_ = omitted_.empty() ? kept : common_ties(Ties(kept.size()), kept);
}

bool CheckpointFiles::fit(const Schema& wanted,
                          const std::function<bool(const std::string&)>& may_hide,
                          const std::function<bool(const std::string&, bool)>& may_tie) {
  std::multimap<std::string, std::string> by_shape;
  for (const TensorInfo& tensor : wanted) {
    if (find_tensor(schema_, tensor.name) && !omitted_.contains(tensor.name))
      by_shape.emplace(describe(tensor), tensor.name);
  }
  Omitted more;
  for (const TensorInfo& tensor : wanted) {
    const auto [first, last] = by_shape.equal_range(describe(tensor));
    if (first != last && !find_tensor(schema_, tensor.name) &&
        may_tie(tensor.name, std::next(first) == last))
      more[tensor.name] = first->second;
  }
  const auto is_hidden = [&](const std::string& name) {
    return !find_tensor(wanted, name) && may_hide(name);
  };
  const size_t hidden =
      std::erase_if(held_, [&](const Held& held) { return is_hidden(held.tensor.name); });
  std::erase_if(omitted_, [&](const auto& tie) { return is_hidden(tie.first); });
  settle(more);
  return hidden != 0 || !more.empty();
}

void CheckpointFiles::show_only(const Schema& wanted) {
  fit(
      wanted, [](const std::string& /*name*/) { return true; },
      [](const std::string& /*name*/, bool /*is_only_match*/) { return false; });
}

}  // namespace weightpulse
