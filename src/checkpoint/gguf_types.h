#pragma once

#include <weightpulse/weights.h>

namespace weightpulse {

/// One of GGUF's tensor types.
struct GgufType {
  uint32_t number;
  std::string_view name;
  unsigned block_elements;
  unsigned block_bytes;
  DType dtype = DType::kU8;  ///< Blocks with scales inside travel as their bytes.
};

/// Null if no known type has this number.
const GgufType* find_gguf_type(uint64_t number);

}  // namespace weightpulse
