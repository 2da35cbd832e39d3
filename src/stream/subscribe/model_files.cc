#include "stream/subscribe/model_files.h"

#include <ranges>
#include <set>

#include "base/text.h"

namespace weightpulse {
namespace {

/// Empty if there is no index, or a damaged one.
std::map<std::string, std::string> weight_map_of(const fs::path& weights) {
  try {
    return read_weight_map(weights.native() + ".index.json");
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return {};
  }
}

/// Empty if the file is missing, or is not safetensors.
Schema tensors_of(const fs::path& file) {
  try {
    return CheckpointFiles(file).schema();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIoError) throw;
    return {};
  }
}

void move_file(const fs::path& from, const fs::path& to) {
  create_folders(to.parent_path());
  std::error_code error;
  // A relative link, as in a Hugging Face cache, would point elsewhere from its new place.
  if (fs::is_symlink(from)) {
    fs::create_symlink(fs::absolute(from.parent_path() / fs::read_symlink(from)), to, error);
    if (!error) remove_file(from);
  } else {
    fs::rename(from, to, error);
  }
  if (error) throw IoError(concat("cannot move ", from, " aside: ", error.message()));
}

/// The files that the weights under these names lie in, each model's index after its shards.
std::vector<fs::path> weight_files_of(const fs::path& folder,
                                      const std::vector<std::string>& weights_names) {
  std::vector<fs::path> files;
  for (const std::string& name : std::set(weights_names.begin(), weights_names.end())) {
    if (!is_plain_path(name) || !name.ends_with(".safetensors")) continue;
    std::set<std::string> names = {name};
    for (const auto& [tensor, shard] : weight_map_of(folder / name)) {
      if (shard.ends_with(".safetensors")) names.insert(subfolder_of(name) + shard);
    }
    for (const std::string& each : names) files.push_back(folder / each);
    files.push_back(folder / (name + ".index.json"));
  }
  std::erase_if(files, std::not_fn(is_present));
  return files;
}

/// Without such a file, a folder does not load.
bool is_gate(const fs::path& path) {
  const fs::path name = path.filename();
  return name == kConfigName || name == kAdapterConfigName || name == kPipelineConfigName;
}

}  // namespace

void tidy_subfolder(const fs::path& folder, const std::string& subfolder) {
  if (subfolder.empty()) return;
  for (fs::path part = fs::path(subfolder).parent_path(); !part.empty();
       part = part.parent_path()) {
    std::error_code ignored;
    if (fs::is_symlink(folder / part, ignored))
      throw InvalidArgument(
          concat(folder / part, " is a link to another folder; remove it, or put a copy there"));
  }
  remove_pending_files(folder / subfolder);
}

void move_aside_unrelated(const StreamContext& context, const fs::path& folder,
                          const std::vector<std::string>& weights_names, const Schema& schema) {
  std::vector<std::string> subfolders;
  const auto is_unrelated = [&](const std::string& name) {
    const auto is_shared = [&](const std::string& tensor) {
      return find_tensor(schema, subfolder_of(name) + tensor).has_value();
    };
    const Schema tensors = tensors_of(folder / name);
    const std::map<std::string, std::string> shards = weight_map_of(folder / name);
    return (!tensors.empty() && std::ranges::none_of(tensors, is_shared, &TensorInfo::name)) ||
           (!shards.empty() && std::ranges::none_of(std::views::keys(shards), is_shared));
  };
  if (std::ranges::none_of(weights_names, is_unrelated)) return;
  for (const std::string& name : weights_names) {
    if (!subfolder_of(name).empty()) subfolders.push_back(subfolder_of(name));
  }
  fs::path aside = folder / "replaced-model";
  for (int number = 2; is_present(aside); ++number)
    aside = folder / concat("replaced-model-", number);
  context.warn(
      concat(folder, " holds a model with none of the stream's tensors; moving it to ", aside));
  for (const std::string& file : list_side_files(folder, subfolders))
    move_file(folder / file, aside / file);
  for (const fs::path& file : weight_files_of(folder, weights_names))
    move_file(file, aside / file.lexically_relative(folder));
}

void replace_model(const fs::path& folder, const Replacement& replacement) {
  const auto& [weights, write_in_place, plan, side_files, old_weights_names, old_side_files] =
      replacement;
  // All is written before anything is touched, so a full disk changes nothing.
  std::vector<PendingFile> changed = write_side_files(side_files, folder);
  for (PendingFile& file : weights) file.close();
  std::vector<fs::path> dropped;
  for (const std::string& name : old_side_files) {
    if (is_side_file(name) && !side_files.contains(name)) dropped.push_back(folder / name);
  }
  std::vector<std::string> weights_names = plan.weights_names;
  std::ranges::copy(old_weights_names, std::back_inserter(weights_names));
  std::vector<fs::path> old_weights = weight_files_of(folder, weights_names);

  // The folder's own config is the first to go, and the last to come.
  const auto turn_of = [&](const fs::path& file) {
    return !is_gate(file) ? 0 : file == folder / file.filename() ? 2 : 1;
  };
  // Unless one rename does it all, the config is away meanwhile.
  if (write_in_place || changed.size() + dropped.size() + (weights.empty() ? 0 : 1) > 1) {
    std::vector<fs::path> gates;
    for (const auto& [name, bytes] : side_files) {
      if (!is_gate(name)) continue;
      gates.push_back(folder / name);
      if (std::ranges::count(changed, gates.back(), &File::path) != 0) continue;
      changed.emplace_back(gates.back()).write(0, bytes);
      changed.back().close();
    }
    std::ranges::copy_if(dropped, std::back_inserter(gates), is_gate);
    std::ranges::sort(gates, std::greater(), turn_of);
    for (const fs::path& gate : gates) {
      remove_file(gate);
      sync_names(gate.parent_path());
    }
  }
  if (write_in_place) write_in_place();
  // Old shards must never lie beside new ones.
  if (weights.size() > 1) {
    for (const fs::path& file : old_weights) remove_file(file);
  }
  for (PendingFile& file : weights) file.replace();
  // Some engines would prefer shards that a single file has replaced.
  for (const std::string& name : plan.names()) std::erase(old_weights, folder / name);
  for (const fs::path& file : old_weights) remove_file(file);
  for (const fs::path& file : dropped) remove_file(file);
  for (const int turn : {0, 1, 2}) {
    for (PendingFile& file : changed) {
      if (turn_of(file.path()) == turn) file.replace();
    }
  }
}

void warn_of_stale_files(const StreamContext& context, const fs::path& folder, const FilePlan& plan,
                         const SideFiles& side_files) {
  std::vector<std::string> stale;
  for (const std::string& name : plan.weights_names) {
    std::ranges::move(list_other_weights(folder, subfolder_of(name), plan.names()),
                      std::back_inserter(stale));
  }
  if (plan.weights_names.front() != kAdapterWeightsName &&
      !side_files.contains(kAdapterConfigName) && is_present(folder / kAdapterConfigName))
    stale.emplace_back(kAdapterConfigName);
  for (const std::string& name : stale) {
    context.warn_once(Conflict(concat(folder / name, " is not from the stream")),
                      "a loader might prefer it, so remove it");
  }
}

}  // namespace weightpulse
