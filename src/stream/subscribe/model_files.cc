#include "stream/subscribe/model_files.h"

#include <set>

#include "base/text.h"
#include "checkpoint/files.h"
#include "checkpoint/side_files.h"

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

}  // namespace

std::vector<fs::path> weight_files_of(const fs::path& folder, const std::string& name) {
  std::set<std::string> names = {name};
  for (const auto& [tensor, shard] : weight_map_of(folder / name)) {
    if (shard.ends_with(".safetensors")) names.insert(shard);
  }
  std::vector<fs::path> files;
  for (const std::string& each : names) files.push_back(folder / each);
  files.push_back(folder / (name + ".index.json"));
  std::erase_if(files, std::not_fn(is_present));
  return files;
}

void move_aside_unrelated(const StreamContext& context, const fs::path& folder,
                          const std::string& name, const Schema& schema) {
  const auto is_unrelated = [&](const auto& tensors, auto name_of) {
    const auto is_shared = [&](const std::string& tensor) {
      return find_tensor(schema, tensor).has_value();
    };
    return !tensors.empty() && std::ranges::none_of(tensors, is_shared, name_of);
  };
  if (!is_unrelated(tensors_of(folder / name), &TensorInfo::name) &&
      !is_unrelated(weight_map_of(folder / name), [](const auto& entry) { return entry.first; }))
    return;
  fs::path aside = folder / "replaced-model";
  for (int number = 2; is_present(aside); ++number)
    aside = folder / concat("replaced-model-", number);
  context.warn(
      concat(folder, " holds a model with none of the stream's tensors; moving it to ", aside));
  for (const std::string& file : list_side_files(folder)) move_file(folder / file, aside / file);
  for (const fs::path& file : weight_files_of(folder, name))
    move_file(file, aside / file.lexically_relative(folder));
}

}  // namespace weightpulse
