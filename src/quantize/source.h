#pragma once

#include "quantize/plan.h"

namespace weightpulse {

/// By the row at which a band starts, and the matrix: the bounds of that band's blocks.
using BandBounds = std::map<std::string, std::vector<kernels::Bounds>>;

/// Whether other ranks hold rows of some band of the matrix.
bool is_straddled(const kernels::Matrix& matrix);
/// This rank's bounds for each band that it shares with other ranks.
BandBounds measure_shared_bands(std::span<const TensorPlan> plans);
/// Raises each entry of `largest` to the F32 bits of the largest magnitude that this rank holds of
/// the matrix with that name. Takes only matrices that have a global scale.
void measure_largest(std::span<const TensorPlan> plans, std::map<std::string, uint32_t>& largest,
                     const Execution& execution);

/// The outputs of `plans`. A cell is quantised when it is read, on the GPU that has its weights or
/// else on the host, so it is compared and hashed while still in the cache. `shared` has the bounds
/// of straddled bands over all ranks.
Share quantized_share(std::vector<TensorPlan> plans, const BandBounds& shared);

}  // namespace weightpulse
