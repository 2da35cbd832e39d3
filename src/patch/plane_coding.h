#pragma once

#include "base/compress.h"
#include "base/wire.h"
#include "tensor/dtype.h"

namespace weightpulse {

/// Codes lanes by byte position: exponents compress well on their own, and fractions not at all.
class PlaneCoder {
 public:
  void encode(ByteView lanes, DType dtype, WireWriter& out);
  void decode(WireReader& in, DType dtype, MutableByteView lanes);

 private:
  Compressor compressor_;
  Buffer<uint8_t> planes_;
};

}  // namespace weightpulse
