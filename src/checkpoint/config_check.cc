#include "checkpoint/config_check.h"

#include <set>

#include "base/text.h"
#include "checkpoint/config.h"
#include "checkpoint/config_json.h"
#include "tensor/dtype.h"
#include "tensor/names.h"
#include "tensor/placement.h"

namespace weightpulse {
namespace {

using Finding = std::optional<std::string>;

std::optional<uint64_t> count_in(const Config& config, const char* key) {
  const Config& value = field(config, key);
  return value.is_number_unsigned() ? std::optional<uint64_t>(value) : std::nullopt;
}

const TensorInfo* find_ending(const Schema& tensors, std::string_view ending) {
  const auto found = std::ranges::find_if(
      tensors, [&](const TensorInfo& tensor) { return tensor.name.ends_with(ending); });
  return found == tensors.end() ? nullptr : &*found;
}

/// A name up to the end of its first number, such as "model.layers.3", and that number.
std::optional<std::pair<std::string, uint64_t>> block_of(std::string_view name) {
  for (const std::string_view word : split(name, '.')) {
    if (const std::optional<uint64_t> number = parse_number(word))
      return std::pair(std::string(name.substr(0, word.data() + word.size() - name.data())),
                       *number);
  }
  return std::nullopt;
}

/// The language model's embeddings. Null unless there is exactly one such tensor outside the
/// layers.
const TensorInfo* embeddings_of(const Schema& tensors) {
  const TensorInfo* found = nullptr;
  for (const TensorInfo& tensor : tensors) {
    const std::string layer = owner_of(tensor.name);
    const std::string_view word = last_word(layer);
    if (tensor.shape.size() != 2 || last_word(tensor.name) != "weight" ||
        (word != "embed_tokens" && word != "wte" && word != "embed_in") || block_of(layer) ||
        layer.starts_with("mtp") || layer.find('/') != std::string::npos)
      continue;
    if (found != nullptr) return nullptr;
    found = &tensor;
  }
  return found;
}

/// The numbered layers beside the embeddings.
class Stack {
 public:
  Stack(const Config& text, const Schema& tensors) : count(count_in(text, "num_hidden_layers")) {
    if (const TensorInfo* embeddings = embeddings_of(tensors)) {
      const std::string model = owner_of(owner_of(embeddings->name));
      name_ = model.empty() ? "layers" : model + ".layers";
    }
    // Draft layers may follow the model's own, and configs count them under many keys.
    for (const auto& entry : text.items()) {
      const bool is_of_draft = entry.key().find("nextn") != std::string::npos ||
                               entry.key().find("mtp") != std::string::npos;
      if (is_of_draft && entry.value().is_number_unsigned())
        drafts += entry.value().get<uint64_t>();
    }
  }

  /// The number of the layer that holds `tensor`, if that layer is in the stack.
  std::optional<uint64_t> number_of(const std::string& tensor) const {
    const auto block = block_of(tensor);
    if (!count || !block || name_.empty() || owner_of(block->first) != name_) return std::nullopt;
    return block->second;
  }

  std::optional<uint64_t> count;
  uint64_t drafts = 0;

 private:
  std::string name_;
};

Finding check_side(const Config& text, const char* key, const TensorInfo* tensor, size_t axis) {
  const std::optional<uint64_t> size = count_in(text, key);
  if (!size || tensor == nullptr || tensor->shape.size() != 2 || tensor->shape[axis] == size)
    return std::nullopt;
  return concat(key, " is ", *size, ", but tensor ", quote(tensor->name), " is ",
                describe(*tensor));
}

Finding check_layers(const Config& text, const Schema& tensors) {
  const Stack stack(text, tensors);
  std::set<uint64_t> numbers;
  std::set<uint64_t> experts;
  std::vector<const TensorInfo*> up_projections;
  for (const TensorInfo& tensor : tensors) {
    const std::optional<uint64_t> number = stack.number_of(tensor.name);
    if (!number) continue;
    numbers.insert(*number);
    const std::string holder = owner_of(owner_of(tensor.name));
    const std::optional<uint64_t> expert = parse_number(last_word(holder));
    if (expert && owner_of(holder).ends_with(".experts")) experts.insert(*expert);
    if (tensor.name.ends_with(concat(*number, ".mlp.up_proj.weight")))
      up_projections.push_back(&tensor);
  }
  if (numbers.empty()) return std::nullopt;
  // A stream may leave out frozen layers, but one that ends early is of a shorter model.
  const uint64_t end = *numbers.rbegin() + 1;
  if (end > *stack.count + stack.drafts || (end < stack.count && numbers.size() == end))
    return concat("num_hidden_layers is ", *stack.count, ", but the tensors have ", end, " layers");
  const auto fits = [&](const TensorInfo* each) {
    return !check_side(text, "intermediate_size", each, 0);
  };
  if (!up_projections.empty() && experts.empty() && std::ranges::none_of(up_projections, fits))
    return check_side(text, "intermediate_size", up_projections.front(), 0);
  Finding finding;
  for (const char* key : {"n_routed_experts", "num_experts", "num_local_experts"}) {
    const std::optional<uint64_t> count = count_in(text, key);
    if (!count || experts.empty()) continue;
    if (count == *experts.rbegin() + 1) return std::nullopt;
    finding = concat(key, " is ", *count, ", but the tensors have ", *experts.rbegin() + 1);
  }
  return finding;
}

Finding check_sizes(const Config& config, const Schema& tensors) {
  // A model that brings its own code may mean anything by these keys.
  const TensorInfo* embeddings = embeddings_of(tensors);
  const Config& text = text_config(config);
  if (config.contains("auto_map") || embeddings == nullptr) return std::nullopt;
  // Some models have rows for images or sounds beyond the vocabulary, but none of those in its
  // head.
  Finding of_embeddings = check_side(text, "vocab_size", embeddings, 0);
  const TensorInfo* head = find_ending(tensors, "lm_head.weight");
  if (of_embeddings && (head == nullptr || check_side(text, "vocab_size", head, 0)))
    return of_embeddings;
  return check_layers(text, tensors);
}

Finding check_blocks(const Config& block, const Schema& tensors) {
  if (!block.is_array() || block.size() != 2 ||
      !std::all_of(block.begin(), block.end(),
                   [](const Config& side) { return side.is_number_unsigned() && side != 0; }))
    return std::nullopt;
  Finding finding;
  for (const TensorInfo& codes : tensors) {
    const std::optional<size_t> t = find_tensor(tensors, codes.name + "_scale_inv");
    if (!t || codes.shape.size() != 2) continue;
    const Extents wanted = {divide_up(codes.shape[0], block[0]),
                            divide_up(codes.shape[1], block[1])};
    if (tensors[*t].shape == wanted) return std::nullopt;
    finding = concat("weight_block_size is ", block.dump(), ", but tensor ", quote(codes.name),
                     " is ", describe(codes), " with scales of ", describe(tensors[*t]));
  }
  return finding;
}

Finding check_quantization(const SideFiles& files, const Config& config, const Schema& tensors) {
  const Config& recipe = quantization_config(config);
  const Config& method = field(recipe, "quant_method");
  // These endings belong to one method each.
  for (const auto& [ending, owner] :
       {std::pair(".weight_scale_inv", "fp8"), {".weight_packed", "compressed-tensors"}}) {
    const TensorInfo* coded = find_ending(tensors, ending);
    const bool is_other = method != owner && (method == "fp8" || method == "compressed-tensors");
    if (coded == nullptr || files.contains("hf_quant_config.json")) continue;
    if (recipe.is_null() || is_other) {
      return concat("quantization_config ", is_other ? "says " + method.dump() : "is missing",
                    ", but tensor ", quote(coded->name), " is of ", quote(owner));
    }
  }
  const auto may_hold_codes = [](const TensorInfo& tensor) {
    return traits(tensor.dtype).bits <= 8 || traits(tensor.dtype).exponent_bits == 0;
  };
  if (std::ranges::any_of(tensors, may_hold_codes))
    return check_blocks(field(recipe, "weight_block_size"), tensors);
  // Loaders apply the other methods themselves, to weights that are not quantised yet.
  for (const char* name : {"awq", "fp8", "gptq", "mxfp4", "compressed-tensors"}) {
    if (method == name && field(recipe, "format") != "dense" &&
        field(recipe, "format") != "fakequant")
      return concat("quantization_config says ", quote(name), ", but no tensor is quantised");
  }
  return std::nullopt;
}

/// The dtype of most of the elements that are floats of 16 or 32 bits, apart from scales.
std::optional<DType> usual_float(const Schema& tensors) {
  std::map<DType, uint64_t> elements;
  for (const TensorInfo& tensor : tensors) {
    if (is_plain_float(tensor.dtype) && last_word(tensor.name).find("scale") == std::string::npos)
      elements[tensor.dtype] += tensor.elements();
  }
  if (elements.empty()) return std::nullopt;
  return std::ranges::max_element(elements, {}, [](const auto& each) { return each.second; })
      ->first;
}

constexpr std::array kDtypeKeys = {"dtype", "torch_dtype"};

}  // namespace

Finding find_contradiction(const SideFiles& files, const Schema& tensors) {
  const Config config = config_of(files, kConfigName);
  if (config.is_null()) return std::nullopt;
  const Finding finding = check_quantization(files, config, tensors);
  return finding ? finding : check_sizes(config, tensors);
}

Finding find_lossy_dtype(const SideFiles& files, const Schema& tensors) {
  const Config config = config_of(files, kConfigName);
  const DType usual = usual_float(tensors).value_or(DType::kF32);
  const char* other = usual == DType::kBF16 ? "float16" : "bfloat16";
  for (const char* key : kDtypeKeys) {
    if (usual != DType::kF32 && field(config, key) == other)
      return concat(key, " is ", other, ", but the tensors are ", framework_name(usual));
  }
  return std::nullopt;
}

void mend_dtype(SideFiles& files, const Schema& tensors) {
  const Config before = config_of(files, kConfigName);
  const std::optional<DType> usual = usual_float(tensors);
  if (before.is_null() || !usual) return;
  Config config = before;
  const auto mend = [&](Config& part) {
    for (const char* key : kDtypeKeys) {
      if (field(part, key).is_string()) part[key] = framework_name(*usual);
    }
  };
  mend(config);
  if (&text_config(before) != &before) mend(config["text_config"]);
  if (config != before) files[kConfigName] = dump_config(config);
}

SideFiles read_config(const fs::path& folder) {
  if (!is_present(folder / kConfigName)) return {};
  return {{kConfigName, read_file(folder / kConfigName, kMaxSideBytes)}};
}

bool is_same_kind(const SideFiles& first, const SideFiles& second) {
  const auto kind_of = [](const SideFiles& files) {
    const Config config = config_of(files, kConfigName);
    return std::pair(field(config, "model_type"),
                     field(quantization_config(config), "quant_method"));
  };
  return kind_of(first) == kind_of(second);
}

bool has_embeddings(const Schema& tensors) { return embeddings_of(tensors) != nullptr; }

Schema joined(const Schema& first, const Schema& second) {
  Schema all;
  std::ranges::merge(first, second, std::back_inserter(all), {}, &TensorInfo::name,
                     &TensorInfo::name);
  return all;
}

Schema list_untrained(const Schema& held, const Schema& published, const SideFiles& files) {
  const auto is_held = [&](const TensorInfo& tensor) {
    const std::optional<size_t> t = find_tensor(held, tensor.name);
    return t && held[*t].shape == tensor.shape;
  };
  if (std::ranges::none_of(published, is_held)) return {};  // It is another model.
  // Where a name has no number, its layer stands in for its block.
  const auto place_of = [](const TensorInfo& tensor) {
    const auto block = block_of(tensor.name);
    return block ? block->first : owner_of(tensor.name);
  };
  std::set<std::string> held_places;
  for (const TensorInfo& tensor : held) held_places.insert(place_of(tensor));
  std::set<std::string> places;
  std::set<std::string> layers;
  std::set<Extents> outer_shapes;
  bool has_same_names = true;
  for (const TensorInfo& tensor : published) {
    layers.insert(owner_of(tensor.name));
    if (is_head(tensor.name)) continue;
    if (!held_places.contains(place_of(tensor))) return {};
    places.insert(place_of(tensor));
    has_same_names = has_same_names && find_tensor(held, tensor.name);
    if (!block_of(tensor.name) && tensor.shape.size() == 2) outer_shapes.insert(tensor.shape);
  }

  const Config config = config_of(files, kConfigName);
  const Stack stack(text_config(config), held);
  const bool has_own_head = ties_head(files) == false;
  Schema untrained;
  for (const TensorInfo& tensor : held) {
    const std::optional<uint64_t> number = stack.number_of(tensor.name);
    // A loader would prefer a stale copy of the embeddings to the tensor that it is tied to.
    const bool may_be_tied =
        is_head(tensor.name) || (!block_of(tensor.name) && outer_shapes.contains(tensor.shape));
    if (layers.contains(owner_of(tensor.name)) || tensor.name.find('/') != std::string::npos ||
        (places.contains(place_of(tensor)) && !has_same_names) || (may_be_tied && !has_own_head) ||
        (number && *number >= *stack.count + stack.drafts))
      continue;
    untrained.push_back(tensor);
  }
  if (config.is_null() || places.empty() || find_contradiction(files, joined(published, untrained)))
    return {};
  return untrained;
}

}  // namespace weightpulse
