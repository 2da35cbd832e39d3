#pragma once

#include <weightpulse/internal/access.h>

#include <optional>

#include "tensor/names.h"

namespace weightpulse {

/// The layer that a matrix of a checkpoint belongs to.
struct Layer {
  LayerKind kind;
  /// The layer's name in the checkpoint, and then its name in memory if that differs.
  std::vector<std::string> names;
  bool has_experts = false;  ///< The tensor holds a matrix for each expert.
};

/// Empty unless the tensor is a layer's matrix, or holds the matrices of fused experts. Names
/// decide whatever `model` does not say.
std::optional<Layer> layer_of(const TensorInfo& tensor, const ModelDescription& model);

}  // namespace weightpulse
