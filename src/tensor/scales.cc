#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/text.h"
#include "tensor/dtype.h"
#include "tensor/names.h"

namespace weightpulse {
namespace {

bool is_quantised(const TensorInfo& tensor) {
  const bool is_packed = tensor.dtype == DType::kI32 || tensor.dtype == DType::kU32;
  return tensor.shape.size() >= 2 && tensor.dtype != DType::kBool &&
         (is_packed || traits(tensor.dtype).bits <= 8);
}

/// Whether the name alone marks a scale. In some frameworks, a plain "scale" is a norm's weight.
bool names_a_scale(std::string_view name) {
  const std::string last = lower_case(last_word(name));
  const auto starts = [&](const char* word) { return last.starts_with(word); };
  const auto is = [&](const char* word) { return last == word; };
  return std::ranges::any_of(std::array{"weight_scale", "input_scale", "output_scale"}, starts) ||
         last.ends_with("_scale_inv") || last.ends_with("_global_scale") ||
         std::ranges::any_of(std::array{"k_scale", "v_scale", "kv_scale", "absmax", "nested_absmax",
                                        "quant_map", "nested_quant_map", "scb"},
                             is);
}

}  // namespace

bool Cast::keeps(const std::string& name) const {
  if (dtype != DType::kF32 && names_a_scale(name)) return true;
  return std::ranges::any_of(keep, [&](const std::string& pattern) {
    return name == pattern || (std::strpbrk(pattern.c_str(), "*?[\\") != nullptr &&
                               ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0);
  });
}

std::vector<std::string> Cast::scales_by_context(const std::vector<TensorInfo>& tensors) const {
  std::set<std::string, std::less<>> owners;
  for (const TensorInfo& tensor : tensors) {
    if (is_quantised(tensor)) owners.insert({owner_of(tensor.name), tensor.name});
  }
  std::vector<std::string> scales;
  if (dtype == DType::kF32 || owners.empty()) return scales;
  for (const TensorInfo& tensor : tensors) {
    const std::string last = lower_case(last_word(tensor.name));
    const bool is_for_weights =
        owners.contains(owner_of(tensor.name)) &&
        std::ranges::any_of(std::array{"scale", "absmax", "amax", "quant_map", "scb"},
                            [&](const char* word) { return last.find(word) != std::string::npos; });
    if (tensor.dtype == DType::kF32 && is_for_weights && !keeps(tensor.name))
      scales.push_back(tensor.name);
  }
  return scales;
}

}  // namespace weightpulse
