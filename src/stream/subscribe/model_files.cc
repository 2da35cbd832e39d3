#include "stream/subscribe/model_files.h"

#include <ranges>

#include "base/text.h"
#include "checkpoint/gguf_model.h"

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
    return CheckpointFiles(file, CheckpointFiles::kEvenIfUnfinished).schema();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIoError) throw;
    return {};
  }
}

void move_file(const fs::path& from, const fs::path& to) {
  create_folders(to.parent_path());
  std::error_code error;
  // A relative symbolic link, as in a Hugging Face cache, would point elsewhere once moved.
  if (fs::is_symlink(from)) {
    fs::create_symlink(fs::absolute(from.parent_path() / fs::read_symlink(from)), to, error);
    if (!error) remove_file(from);
  } else {
    fs::rename(from, to, error);
  }
  if (error) throw IoError(concat("cannot move ", from, " aside: ", error.message()));
  sync_names(to.parent_path());
}

/// Copies the named files to the new folder `target`, all or none. The caller has locked `folder`,
/// so the copies can be staged under a fixed name, which the next try clears after a kill.
void copy_files(const fs::path& folder, const std::vector<std::string>& names,
                const fs::path& target) {
  const fs::path staging = folder / ".weightpulse.aside";
  std::error_code ignored;
  fs::remove_all(staging, ignored);
  try {
    create_folders(staging);
    for (const std::string& name : names) {
      const std::optional<File> original = File::open_if_exists(folder / name);
      if (!original) continue;
      create_folders((staging / name).parent_path());
      // The copy of a private file must stay private.
      PendingFile copy(staging / name,
                       static_cast<unsigned>(fs::status(original->path()).permissions()));
      copy.write(*original);
      copy.replace();
    }
    rename_file(staging, target);
  } catch (...) {
    fs::remove_all(staging, ignored);
    throw;
  }
}

/// The subfolder for files that are set aside. `number` counts from 1.
fs::path aside_folder(const fs::path& folder, int number) {
  return folder / (number == 1 ? "replaced-model" : concat("replaced-model-", number));
}

/// Whether `path` is a config file, without which a folder does not load.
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

std::vector<std::string> weight_files_of(const fs::path& folder,
                                         const std::vector<std::string>& weights_names) {
  std::vector<std::string> files;
  for (const std::string& name : std::set(weights_names.begin(), weights_names.end())) {
    if (!is_plain_path(name) || !name.ends_with(".safetensors")) continue;
    std::set<std::string> names = {name};
    for (const auto& [tensor, shard] : weight_map_of(folder / name)) {
      if (shard.ends_with(".safetensors")) names.insert(subfolder_of(name) + shard);
    }
    std::ranges::copy(names, std::back_inserter(files));
    // The index comes last, so that it is removed last: with it, a model that lacks a shard does
    // not load.
    files.push_back(name + ".index.json");
  }
  std::erase_if(files, [&](const std::string& name) { return !is_present(folder / name); });
  return files;
}

std::vector<std::string> loadable_files_of(const fs::path& folder,
                                           const std::vector<std::string>& weights_names) {
  std::vector<std::string> files = weight_files_of(folder, weights_names);
  for (const std::string& name : weights_names) {
    for (std::string& other : list_other_weights(folder, subfolder_of(name), files)) {
      // A GGUF file is loaded by its own name, and a hook may have made it from this very folder.
      if (!has_gguf_name(other)) files.push_back(std::move(other));
    }
  }
  return files;
}

bool holds_unrelated_model(const fs::path& folder, const std::vector<std::string>& weights_names,
                           const std::set<std::string>& tensors) {
  return std::ranges::any_of(weights_names, [&](const std::string& name) {
    const auto is_shared = [&](const std::string& tensor) {
      return tensors.contains(subfolder_of(name) + tensor);
    };
    const Schema held = tensors_of(folder / name);
    const std::map<std::string, std::string> shards = weight_map_of(folder / name);
    return (!held.empty() && std::ranges::none_of(held, is_shared, &TensorInfo::name)) ||
           (!shards.empty() && std::ranges::none_of(std::views::keys(shards), is_shared));
  });
}

void refuse_returning_files(const fs::path& folder, const std::vector<std::string>& names) {
  for (int number = 1; is_present(aside_folder(folder, number)); ++number) {
    for (const std::string& name : names) {
      if (!is_present(aside_folder(folder, number) / name)) continue;
      throw Conflict(concat(folder / name, " has come back since it was moved to ",
                            aside_folder(folder, number),
                            ", and a loader might prefer it to the stream's own; keep it in "
                            "another folder"));
    }
  }
}

void set_aside(const StreamContext& context, const fs::path& folder, const SetAside& files) {
  if (files.empty()) return;
  int number = 1;
  while (is_present(aside_folder(folder, number))) ++number;
  const fs::path aside = aside_folder(folder, number);
  // Only the copies need disk space. They come first, so that a full disk changes nothing.
  copy_files(folder, files.copied, aside);
  for (const std::string& name : files.moved) move_file(folder / name, aside / name);
  const size_t count = files.copied.size() + files.moved.size();
  context.warn(concat(folder / (files.moved.empty() ? files.copied : files.moved).back(),
                      count == 1 ? " is" : concat(" and ", count - 1, " more are"),
                      " not from the stream, and now kept in ", aside));
}

void replace_model(const fs::path& folder, const Replacement& replacement) {
  const auto& [begin, weights, write_in_place, plan, side_files, old_weights_names,
               old_side_files] = replacement;
  // Write all new files before touching the old ones, so that a full disk changes nothing.
  std::vector<PendingFile> changed = write_side_files(side_files, folder);
  for (PendingFile& file : weights) file.close();
  std::vector<fs::path> dropped;
  for (const std::string& name : old_side_files) {
    if (is_side_file(name) && !side_files.contains(name)) dropped.push_back(folder / name);
  }

  // The top-level config is removed first and restored last.
  const auto turn_of = [&](const fs::path& file) {
    return !is_gate(file) ? 0 : file == folder / file.filename() ? 2 : 1;
  };
  // If more changes than just the weights or one other file, the configs are removed meanwhile, so
  // that no loader sees a mixture.
  std::vector<fs::path> gates;
  if (changed.size() + dropped.size() + (write_in_place || !weights.empty() ? 1 : 0) > 1) {
    for (const auto& [name, bytes] : side_files) {
      if (!is_gate(name)) continue;
      gates.push_back(folder / name);
      if (std::ranges::count(changed, gates.back(), &File::path) != 0) continue;
      changed.emplace_back(gates.back()).write(0, bytes);
      changed.back().close();
    }
    std::ranges::copy_if(dropped, std::back_inserter(gates), is_gate);
    std::ranges::sort(gates, std::greater(), turn_of);
  }
  begin();
  std::vector<std::string> weights_names = plan.weights_names;
  std::ranges::copy(old_weights_names, std::back_inserter(weights_names));
  std::vector<std::string> old_weights = weight_files_of(folder, weights_names);
  for (const fs::path& gate : gates) {
    remove_file(gate);
    sync_names(gate.parent_path());
  }
  if (write_in_place) write_in_place();
  // Old shards must never lie beside new ones.
  if (weights.size() > 1) {
    for (const std::string& name : old_weights) remove_file(folder / name);
  }
  for (PendingFile& file : weights) file.replace();
  // Some engines would prefer leftover shards to the single file that has replaced them.
  for (const std::string& name : plan.names()) std::erase(old_weights, name);
  for (const std::string& name : old_weights) remove_file(folder / name);
  for (const fs::path& file : dropped) remove_file(file);
  for (const int turn : {0, 1, 2}) {
    for (PendingFile& file : changed) {
      if (turn_of(file.path()) == turn) file.replace();
    }
  }
}

}  // namespace weightpulse
