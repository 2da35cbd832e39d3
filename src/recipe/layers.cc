#include "recipe/layers.h"

#include "base/text.h"

namespace weightpulse {
namespace {

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

/// Engines build a router in 16 bits, even one that is a plain Linear or has one inside it.
bool is_router(const std::string& layer) {
  const bool is_inner = is_among(last_word(layer), {"classifier", "layer", "linear", "proj", "wg"});
  return is_among(last_word(is_inner ? owner_of(layer) : layer),
                  {"gate", "router", "shared_expert_gate"});
}

/// Engines fuse a state-space layer's projections in pieces that no block or packing divides. They
/// build a projection with one row for each head in 16 bits.
bool is_too_narrow(const TensorInfo& tensor, const std::string& layer) {
  constexpr uint64_t kUnit = 128;
  const std::string_view own = last_word(layer);
  const uint64_t rows = tensor.shape[0];
  if (own.starts_with("in_proj") || own == "x_proj") return rows % kUnit != 0;
  const auto is_number = [](std::string_view word) { return parse_number(word).has_value(); };
  return rows < kUnit && tensor.shape[1] >= 32 * rows && !is_among(own, {"k_proj", "v_proj"}) &&
         std::ranges::any_of(split(layer, '.'), is_number);
}

bool mentions(const std::string& layer, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return layer.find(part) != std::string::npos; });
}

LayerKind kind_by_name(const std::string& layer) {
  const std::string_view own = last_word(layer);
  if (own.find("embed") != std::string_view::npos || is_among(own, {"wte", "wpe", "shared"}))
    return LayerKind::kEmbedding;
  const bool is_in_tower = mentions(layer, {"audio", "projector", "vision", "visual"});
  return is_in_tower ? LayerKind::kOther : LayerKind::kLinear;
}

/// Experts are quantised only under the names of transformers, whose shapes tell their layout.
std::optional<Layer> experts_of(const TensorInfo& tensor, const std::string& layer) {
  if (!mentions(layer, {"experts", "moe"}) || mentions(layer, {"conv"})) return std::nullopt;
  if (is_among(last_word(tensor.name), {"down_proj", "gate_proj", "gate_up_proj", "up_proj"}))
    return Layer{LayerKind::kFusedExperts, {layer}, true};
  // Whatever the checkpoint calls them, engines call them "experts".
  const std::string block = last_word(tensor.name) == "weight" ? owner_of(layer) : layer;
  return Layer{
      LayerKind::kOther, {last_word(block) == "experts" ? block : block + ".experts"}, true};
}

std::optional<Layer> layer_in_checkpoint(const TensorInfo& tensor,
                                         const ModelDescription::Layer* known) {
  const std::string layer = owner_of(tensor.name);
  if (tensor.shape.size() == 3) return experts_of(tensor, layer);
  if (tensor.shape.size() != 2 || last_word(tensor.name) != "weight") return std::nullopt;
  if (is_among(last_word(layer), {"lm_head", "embed_out"})) return Layer{LayerKind::kHead, {layer}};
  const LayerKind kind = known != nullptr ? known->kind : kind_by_name(layer);
  const bool is_left =
      kind == LayerKind::kLinear && (is_router(layer) || is_too_narrow(tensor, layer));
  return Layer{is_left ? LayerKind::kOther : kind, {layer}};
}

/// Adds the names that engines look for, in a config's list of the layers that stay in 16 bits.
/// For a tower they often look up only their own fused name, and may drop the model's prefix.
void add_engine_names(std::vector<std::string>& names) {
  const std::string layer = names.front();
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  if (last_word(owner_of(layer)) == "mamba")
    add(concat(owner_of(owner_of(layer)), ".mixer.", last_word(layer)));
  if (kind_by_name(layer) != LayerKind::kOther || owner_of(layer).empty()) return;
  const std::string_view own = last_word(layer);
  const std::string_view fused = is_among(own, {"q_proj", "qkv"}) ? "qkv_proj"
                                 : own == "gate_proj"             ? "gate_up_proj"
                                 : own == "o_proj"                ? "proj"
                                 : own == "w1"                    ? "w13"
                                                                  : own;
  for (const std::string& name : {layer, concat(owner_of(layer), ".", fused)}) {
    add(name);
    if (name.starts_with("model.")) add(name.substr(name.find('.') + 1));
  }
}

}  // namespace

std::optional<Layer> layer_of(const TensorInfo& tensor, const ModelDescription& model) {
  const auto found = model.layers.find(tensor.name);
  const ModelDescription::Layer* known = found != model.layers.end() ? &found->second : nullptr;
  std::optional<Layer> layer = layer_in_checkpoint(tensor, known);
  if (layer && known != nullptr && known->name != layer->names.front())
    layer->names.push_back(known->name);
  if (layer && layer->kind == LayerKind::kOther) add_engine_names(layer->names);
  return layer;
}

}  // namespace weightpulse
