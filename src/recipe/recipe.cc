#include "recipe/recipe.h"

#include <set>

#include "base/text.h"
#include "checkpoint/files.h"
#include "recipe/method.h"

namespace weightpulse {
namespace {

/// Some models' configs say beside their `quantization_config` how the weights are stored.
void check_outer_keys(const Config& model, const Config& recipe) {
  for (const Config* part : {&model, &text_config(model)}) {
    const Config& experts = field(*part, "expert_dtype");
    if (is_set(experts) && experts != "fp8") refuse_key("expert_dtype", experts, R"(use "fp8")");
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (is_set(field(*part, key)) && nlohmann::json(field(*part, key)) != nlohmann::json(recipe))
        throw InvalidArgument(concat("the recipe has a second, different ", key));
    }
  }
}

std::unique_ptr<Method> read_method(const Config& given, std::string_view label) {
  const Config& recipe = given.contains("quant_method") ? given : quantization_config(given);
  if (recipe.is_null())
    throw InvalidArgument(concat(label, " has no quantization_config, and no quant_method"));
  if (&recipe != &given) check_outer_keys(given, recipe);
  const Config& name = field(recipe, "quant_method");
  try {
    if (name == "fp8") return fp8_method(recipe);
    if (name == "mxfp4") return mxfp4_method(recipe);
    if (name == "compressed-tensors") return compressed_method(recipe);
  } catch (const Config::exception& error) {
    throw InvalidArgument(concat(label, " is not valid: ", printable(error.what())));
  }
  refuse_key("quant_method", name, R"(use "fp8", "compressed-tensors" or "mxfp4")");
}

std::optional<DType> usual_dtype(const Config& config, const Schema& tensors) {
  const TensorInfo* largest = nullptr;
  for (const TensorInfo& tensor : tensors) {
    if ((tensor.dtype == DType::kBF16 || tensor.dtype == DType::kF16) &&
        tensor.name.find("scale") == std::string::npos &&
        (largest == nullptr || tensor.elements() > largest->elements()))
      largest = &tensor;
  }
  if (largest != nullptr) return largest->dtype;
  const Config& named = field(config, is_set(field(config, "dtype")) ? "dtype" : "torch_dtype");
  if (named != "bfloat16" && named != "float16") return std::nullopt;
  return parse_dtype(named.get<std::string>());
}

bool is_calibrated(std::string_view word) {
  constexpr std::array<std::string_view, 7> kOf = {"input", "output", "activation", "q",
                                                   "k",     "v",      "kv"};
  const std::string_view rest = word.substr(std::min(word.find('_'), word.size()));
  return (rest == "_scale" || rest == "_global_scale" || rest == "_zero_point") &&
         std::ranges::count(kOf, word.substr(0, word.find('_'))) != 0;
}

void read_rollout(RecipeDetails& recipe) {
  const CheckpointFiles files(recipe.folder);
  recipe.rollout = files.schema();
  std::set<std::string> quantised;
  for (const Scheme& scheme : recipe.schemes()) {
    const std::string ending = scheme.scales_name("");
    for (const TensorInfo& tensor : recipe.rollout) {
      const std::string weights = tensor.name.substr(0, tensor.name.size() - ending.size());
      if (tensor.name.ends_with(ending) && recipe.find(scheme.codes_name(weights)) != nullptr)
        quantised.insert(weights);
    }
  }
  if (quantised.empty()) {
    throw InvalidArgument(concat(recipe.folder, " has no tensor ",
                                 quote(recipe.schemes().front().scales_name("weight")),
                                 ", so its weights do not follow its config"));
  }
  for (size_t t = 0; t < recipe.rollout.size(); ++t) {
    const TensorInfo& tensor = recipe.rollout[t];
    const std::string_view word = last_word(tensor.name);
    const std::string layer = owner_of(tensor.name);
    const auto bytes = [&] {
      Bytes read(tensor.bytes());
      files.read(t, 0, read);
      return read;
    };
    if (word == "g_idx" || word == "weight_g_idx") {
      throw InvalidArgument(concat(recipe.folder, " has tensor ", quote(tensor.name),
                                   ", whose order of columns needs calibration"));
    }
    if (word == "weight_global_scale" && tensor.dtype == DType::kF32 && tensor.elements() == 1)
      recipe.global_scales[layer + ".weight"] = load<float>(bytes().data());
    if (!is_calibrated(word)) continue;
    // A scale of the KV cache belongs to the attention, and travels with its first matrix.
    for (std::string owner = layer; !owner.empty(); owner = owner_of(owner)) {
      const auto first = quantised.lower_bound(owner + ".");
      if (first == quantised.end() || !first->starts_with(owner + ".")) continue;
      recipe.held.insert({*first, {tensor, bytes()}});
      break;
    }
  }
}

std::shared_ptr<const RecipeDetails> read_recipe(Bytes given, const std::string& label,
                                                 const fs::path& folder) {
  const Config config = parse_config(given, label);
  if (!config.is_object()) throw InvalidArgument(label + " is not a JSON object");
  auto recipe = std::make_shared<RecipeDetails>();
  recipe->method = read_method(config, label);
  recipe->given = std::move(given);
  recipe->folder = folder;
  if (!folder.empty() && has_weights(folder)) read_rollout(*recipe);
  recipe->usual = usual_dtype(config, recipe->rollout);
  if (recipe->rollout.empty() && !recipe->method->calibrated.empty()) {
    throw InvalidArgument(concat("the scales of the recipe's ", recipe->method->calibrated,
                                 " need calibration; give the folder of a rollout checkpoint that "
                                 "has them"));
  }
  return recipe;
}

}  // namespace

Recipe Recipe::open(const fs::path& path) {
  const fs::path local = fs::absolute(local_path(path));
  const fs::path file = is_folder(local) ? local / kConfigName : local;
  Recipe recipe;
  recipe.details_ =
      read_recipe(read_file(file, kMaxSideBytes), concat(file), file == local ? fs::path() : local);
  return recipe;
}

Recipe Recipe::parse(std::string_view json) {
  Recipe recipe;
  recipe.details_ = read_recipe({json.begin(), json.end()}, "the recipe", {});
  return recipe;
}

const Scheme* RecipeDetails::scheme_for(const Layer& layer) const {
  return method->scheme_for(layer);
}

const std::vector<Scheme>& RecipeDetails::schemes() const { return method->schemes; }

const std::string& RecipeDetails::skip_list() const { return method->skip_list; }

const TensorInfo* RecipeDetails::find(const std::string& name) const {
  const std::optional<size_t> t = find_tensor(rollout, name);
  return t ? &rollout[*t] : nullptr;
}

Cast RecipeDetails::cast_for(Cast asked) const {
  if (!usual) return asked;
  if (asked.dtype == DType::kF32) asked.dtype = *usual;
  if (!rollout.empty() && asked.dtype != usual) {
    throw InvalidArgument(concat("dtype is ", framework_name(asked.dtype), ", but ", folder, " is ",
                                 framework_name(*usual)));
  }
  return asked;
}

Cast Internal::cast_for(const Recipe& recipe, Cast asked) {
  return recipe.details().cast_for(std::move(asked));
}

const fs::path& Internal::rollout_folder(const Recipe& recipe) { return recipe.details().folder; }

const Schema& Internal::rollout_tensors(const Recipe& recipe) { return recipe.details().rollout; }

}  // namespace weightpulse
