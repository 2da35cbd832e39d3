#pragma once

#include <weightpulse/weights.h>

#include <optional>

namespace weightpulse {

/// One row of the dtype table, which serves every entry point.
struct DTypeTraits {
  std::string_view name;
  std::string_view framework_name;  ///< As torch and NumPy spell it.
  unsigned bits;
  unsigned lane_bytes;     ///< The unit in which values are compared and coded.
  unsigned exponent_bits;  ///< 0 unless each lane is a float: sign, exponent, fraction.
};

const DTypeTraits& traits(DType dtype);

/// The bytes of one element, or 1 where elements are narrower.
unsigned element_bytes(DType dtype);

inline bool is_plain_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16;
}

/// The dtype with exactly this safetensors name.
std::optional<DType> find_dtype(std::string_view name);

}  // namespace weightpulse
