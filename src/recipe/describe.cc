// The config of a quantised model.
#include "base/text.h"
#include "checkpoint/config.h"
#include "recipe/method.h"
#include "recipe/recipe.h"

namespace weightpulse {
namespace {

std::vector<Layer> unquantised_layers(const RecipeDetails& recipe, const Schema& tensors,
                                      const ModelDescription& model) {
  const auto is_quantised = [&](const std::string& name) {
    return std::ranges::any_of(recipe.schemes(), [&](const Scheme& scheme) {
      return find_tensor(tensors, scheme.scales_name(name)).has_value();
    });
  };
  Schema candidates = tensors;
  // A tied head may not be among the tensors.
  if (model.layers.empty()) candidates.push_back({"lm_head.weight", DType::kBF16, {1, 1}});
  for (const auto& [name, layer] : model.layers) {
    if (layer.is_tied) candidates.push_back({name, DType::kBF16, {1, 1}});
  }
  std::vector<Layer> left;
  for (const TensorInfo& tensor : candidates) {
    if (!is_plain_float(tensor.dtype) || tensor.name.ends_with("_scale_inv") ||
        is_quantised(tensor.name))
      continue;
    if (std::optional<Layer> layer = layer_of(tensor, model)) left.push_back(std::move(*layer));
  }
  return left;
}

/// Where transformers dequantises, it takes the size of a block from the number of scales. It fails
/// if they do not divide a matrix, but otherwise misreads ragged blocks without a word.
void refuse_misread_blocks(const Scheme& scheme, const Schema& tensors) {
  if (scheme.naming != Scheme::Naming::kScaleInverse) return;
  const TensorInfo* misread = nullptr;
  for (const TensorInfo& codes : tensors) {
    const std::optional<size_t> scales = find_tensor(tensors, scheme.scales_name(codes.name));
    for (size_t axis = codes.shape.size() - 2; scales && axis < codes.shape.size(); ++axis) {
      const uint64_t count = tensors[*scales].shape[axis];
      if (codes.shape[axis] % count != 0) return;
      const uint64_t side = codes.shape[axis] / count;
      if (count > 1 && side != scheme.format.height && side != scheme.format.width)
        misread = &codes;
    }
  }
  if (misread == nullptr) return;
  throw InvalidArgument(concat(
      "the blocks do not divide tensor ", quote(misread->name), ", which is ", describe(*misread),
      ", and transformers would load other weights from it; choose another weight_block_size, "
      "leave the layer, or give the folder of a rollout checkpoint that has such blocks"));
}

}  // namespace

void RecipeDetails::describe(SideFiles& files, const Schema& tensors,
                             const ModelDescription& model) const {
  const Config own = parse_config(given, "the recipe");
  if (!files.contains(kConfigName) && !own.contains("model_type")) return;
  Bytes& text = files.try_emplace(kConfigName, given).first->second;
  const Config before = parse_config(text, kConfigName);
  if (!before.is_object()) throw InvalidArgument(concat(kConfigName, " is not a JSON object"));
  if (rollout.empty()) refuse_misread_blocks(schemes().front(), tensors);
  const Config wanted = rollout.empty() ? method->config(unquantised_layers(*this, tensors, model))
                                        : quantization_config(own);

  Config config = before;
  std::vector<Config*> parts = {&config};
  const bool is_inside = text_config(before).contains("quantization_config");
  if (!is_inside) config["quantization_config"] = wanted;
  config.erase("compression_config");
  if (&text_config(before) != &before) parts.push_back(&config["text_config"]);
  for (Config* part : parts) {
    if (part->contains("quantization_config")) (*part)["quantization_config"] = wanted;
    // Engines go by this key of a DeepSeek model, whatever its `quantization_config` says.
    if (part->contains("expert_dtype")) (*part)["expert_dtype"] = "fp8";
  }
  if (config != before) text = dump_config(config);
}

}  // namespace weightpulse
