#pragma once

#include "kernels/quantize.h"
#include "recipe/layers.h"

namespace weightpulse {

/// How some layers are quantised, and what their tensors are called.
struct Scheme {
  enum class Naming : uint8_t {
    kScaleInverse,  ///< DeepSeek's: NAME, and NAME_scale_inv.
    kCompressed,    ///< compressed-tensors': NAME or NAME_packed, NAME_scale, and more.
    kBlocks,        ///< gpt-oss's: NAME_blocks and NAME_scales.
  };

  std::string name;  ///< For messages.
  Naming naming;
  /// A `width` of 0 means a whole row. The tensor settles `weights`, `scale` and `global`.
  kernels::Format format;
  bool has_groups = false;  ///< The width must divide a row.

  std::string codes_name(const std::string& weights) const {
    if (naming == Naming::kBlocks) return weights + "_blocks";
    return format.is_packed ? weights + "_packed" : weights;
  }
  std::string scales_name(const std::string& weights) const {
    if (naming == Naming::kBlocks) return weights + "_scales";
    return weights + (naming == Naming::kCompressed ? "_scale" : "_scale_inv");
  }
};

}  // namespace weightpulse
