#include <algorithm>
#include <set>

#include "base/text.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

bool is_quantised(const TensorInfo& tensor) {
  const bool is_packed = tensor.dtype == DType::kI32 || tensor.dtype == DType::kU32;
  return tensor.shape.size() >= 2 && tensor.dtype != DType::kBool &&
         (is_packed || traits(tensor.dtype).bits <= 8);
}

/// The name up to and including its last dot.
std::string_view owner_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

}  // namespace

std::vector<std::string> Cast::rounded_scales(const std::vector<TensorInfo>& tensors) const {
  std::set<std::string, std::less<>> owners;
  for (const TensorInfo& tensor : tensors) {
    if (is_quantised(tensor))
      owners.insert({std::string(owner_of(tensor.name)), tensor.name + "."});
  }
  std::vector<std::string> scales;
  if (dtype == DType::kF32 || owners.empty()) return scales;
  for (const TensorInfo& tensor : tensors) {
    const std::string_view owner = owner_of(tensor.name);
    const std::string last = lower_case(tensor.name.substr(owner.size()));
    const bool is_for_weights =
        owners.contains(owner) &&
        std::ranges::any_of(std::array{"scale", "absmax", "amax", "quant_map", "scb"},
                            [&](const char* word) { return last.find(word) != std::string::npos; });
    const bool is_for_cache = last == "k_scale" || last == "v_scale" || last == "kv_scale";
    if (tensor.dtype == DType::kF32 && (is_for_weights || is_for_cache) && !keeps(tensor.name))
      scales.push_back(tensor.name);
  }
  return scales;
}

std::string Cast::scale_warning(const std::vector<TensorInfo>& tensors) const {
  const std::vector<std::string> scales = rounded_scales(tensors);
  if (scales.empty()) return "";
  return concat("dtype rounds the scales of quantised tensors, which changes the model: ",
                quote(scales.front()),
                scales.size() > 1 ? concat(" and ", scales.size() - 1, " more") : "",
                "; name them in keep (--keep)");
}

}  // namespace weightpulse
