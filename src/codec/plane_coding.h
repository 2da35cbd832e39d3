#pragma once

#include "base/compress.h"
#include "base/wire.h"
#include "codec/exponent_pairs.h"
#include "tensor/dtype.h"

namespace weightpulse {

/// Codes lanes by byte position: exponents compress well on their own, and fractions not at all.
class PlaneCoder {
 public:
  /// Unless null, `remainder` is continued over the lanes, a strip at a time while that is in
  /// cache.
  void encode(ByteView lanes, DType dtype, WireWriter& out, uint64_t* remainder = nullptr);
  void decode(WireReader& in, DType dtype, MutableByteView lanes);
  /// About how many bytes of some lanes will not compress. There must be at least one lane.
  static size_t noise_in(ByteView lanes, unsigned width);

 private:
  void write_plane(ByteView plane, WireWriter& out);
  /// Returns the bytes, which lie either in the input or in `scratch`.
  ByteView read_plane(WireReader& in, MutableByteView scratch);
  void write_exponents(ByteView plane, WireWriter& out);
  ByteView read_exponents(WireReader& in, MutableByteView scratch);

  Compressor compressor_;
  ExponentPairs exponents_;
  Buffer<uint8_t> planes_;
  Buffer<uint8_t> frame_;
};

}  // namespace weightpulse
