#pragma once

#include "codec/segment.h"

namespace weightpulse {

/// The GPU memory that changes may always take. The budget adds a share of the weights' size.
inline constexpr uint64_t kLeastGpuBudget = 16 << 20;

inline gpu::Listing listing_of(Coding coding) {
  return coding == Coding::kSteps         ? gpu::Listing::kSteps
         : coding == Coding::kDifferences ? gpu::Listing::kDifferences
                                          : gpu::Listing::kNewBits;
}

/// A task that finds the lanes which `codec` would list. Its list has no room yet.
inline gpu::CompareTask compare_task(const gpu::Region& held, const uint8_t* fresh, DType dtype,
                                     Codec codec) {
  const Coding coding = sparse_coding(dtype, codec);
  const unsigned width = lane_width(dtype, coding);
  const auto blocks = divide_up(held.extent / width, gpu::ChangeList::kBlockLanes);
  return {.held = held,
          .fresh = fresh,
          .list = {.blocks = static_cast<uint16_t>(blocks), .width = static_cast<uint8_t>(width)},
          .element_bits = static_cast<uint8_t>(std::bit_ceil(traits(dtype).bits)),
          .lists_whole_elements = coding == Coding::kNewBits && traits(dtype).bits == 64};
}

}  // namespace weightpulse
