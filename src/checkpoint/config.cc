#include "checkpoint/config.h"

#include <set>

#include "base/text.h"
#include "checkpoint/config_json.h"

namespace weightpulse {
namespace {

Config read_manifest(const fs::path& path) {
  if (!is_present(path)) return {};
  const Bytes text = read_file(path, kMaxSideBytes);
  try {
    return parse_config(text, {});
  } catch (const InvalidArgument&) {
    throw CorruptData(concat(path, " is not valid JSON, so the model's subfolders are unknown"));
  }
}

bool any_name_has(const Schema& schema, std::string_view part) {
  return std::ranges::any_of(schema, [&](const TensorInfo& tensor) {
    return ("." + tensor.name + ".").find(part) != std::string::npos;
  });
}

}  // namespace

std::vector<std::string> list_subfolders(const fs::path& folder) {
  std::set<std::string> found;
  const auto add = [&](const std::string& name, const fs::path& manifest) {
    std::string path = (fs::path(name) / "").lexically_normal();
    if (path.empty() || path == ".") return;
    if (!is_plain_path(path + "file"))
      throw CorruptData(concat(manifest, " names ", quote(name), ", which is not a subfolder"));
    if (is_folder(folder / path)) found.insert(std::move(path));
  };
  const fs::path modules = folder / "modules.json";
  for (const Config& module : read_manifest(modules)) {
    if (module.contains("path") && module["path"].is_string()) add(module["path"], modules);
  }
  const Config pipeline = read_manifest(folder / kPipelineConfigName);
  for (const auto& part : pipeline.items()) {
    if (part.value().is_array()) add(part.key(), folder / kPipelineConfigName);
  }
  // An embedding model's router has modules of its own.
  std::set<std::string> parents = found;
  if (is_present(modules)) parents.insert("");
  for (const std::string& parent : parents) {
    const fs::path path = folder / parent / "router_config.json";
    const Config router = read_manifest(path);
    if (!router.contains("types")) continue;
    for (const auto& type : router["types"].items()) add(parent + type.key(), path);
  }
  return {found.begin(), found.end()};
}

std::optional<bool> ties_head(const SideFiles& files) {
  const Config config = config_of(files, kConfigName);
  std::optional<bool> ties;
  for (const Config* part : {&config, &text_config(config)}) {
    if (const auto found = part->find("tie_word_embeddings"); found != part->end())
      ties = ties.value_or(true) && *found == true;
  }
  return ties;
}

bool is_head(std::string_view tensor) {
  return tensor == "lm_head.weight" || tensor.ends_with(".lm_head.weight");
}

std::vector<std::string> list_outranking_templates(const fs::path& folder, const SideFiles& files) {
  if (!config_of(files, "tokenizer_config.json").contains("chat_template")) return {};
  std::vector<std::string> names = list_side_files(folder, {});
  std::erase_if(names, [&](const std::string& name) {
    return files.contains(name) ||
           !(name == "chat_template.jinja" || name == "chat_template.json" ||
             name.starts_with("additional_chat_templates/"));
  });
  return names;
}

std::string usual_weights_name(const SideFiles& files, const Schema& schema) {
  const bool is_adapter = std::ranges::all_of(schema, [](const TensorInfo& tensor) {
    return tensor.name.starts_with("base_model.") || tensor.name.starts_with("prompt_");
  });
  if (is_adapter && files.contains(kAdapterConfigName)) return kAdapterWeightsName;
  return config_of(files, kConfigName).contains("_diffusers_version") ? kDiffusionWeightsName
                                                                      : kWeightsName;
}

bool is_wrapped_by_peft(const SideFiles& files, const Schema& schema) {
  // A saved adapter may hold a base layer, but not the name that the adapter has in memory.
  if (usual_weights_name(files, schema) == kAdapterWeightsName)
    return any_name_has(schema, ".default.");
  return files.contains(kConfigName) &&
         (any_name_has(schema, ".base_layer.") ||
          (any_name_has(schema, ".base_model.") && any_name_has(schema, ".prompt_encoder.")));
}

}  // namespace weightpulse
