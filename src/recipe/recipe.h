#pragma once

#include <weightpulse/recipe.h>

#include "checkpoint/side_files.h"
#include "recipe/scheme.h"
#include "tensor/dtype.h"
#include "tensor/schema.h"

namespace weightpulse {

class Method;

struct RecipeDetails {
  /// A small tensor of the rollout checkpoint that came from calibration, and is published as it
  /// is.
  struct Held {
    TensorInfo info;
    Bytes bytes;
  };

  /// Null if the layer is not quantised.
  const Scheme* scheme_for(const Layer& layer) const;
  const std::vector<Scheme>& schemes() const;
  /// The key that lists the layers to leave, for messages.
  const std::string& skip_list() const;
  /// Null if the rollout checkpoint has no such tensor.
  const TensorInfo* find(const std::string& name) const;
  /// `asked`, which by default rounds to the rollout checkpoint's dtype. Throws InvalidArgument if
  /// `asked` rounds to another.
  Cast cast_for(Cast asked) const;

  /// Makes the config in `files` that of the quantised `tensors`. If `files` have no config, they
  /// get the one that came with the recipe, if any did. Throws InvalidArgument.
  void describe(SideFiles& files, const Schema& tensors, const ModelDescription& model) const;

  std::shared_ptr<const Method> method;
  Bytes given;                 ///< The JSON that the recipe was read from.
  fs::path folder;             ///< Empty unless the recipe is a folder.
  Schema rollout;              ///< The folder's tensors, if it has weights.
  std::optional<DType> usual;  ///< Of the rollout model's unquantised layers, if 16 bits wide.
  /// By the name of the quantised weights that they travel with.
  std::multimap<std::string, Held> held;
  std::map<std::string, float> global_scales;  ///< NVFP4's, by the name of the weights.
};

}  // namespace weightpulse
