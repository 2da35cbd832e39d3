#pragma once

#include "quantize/plan.h"

namespace weightpulse {

/// Quantises on the host, a *strip* at a time: a few blocks side by side, which stay in the cache
/// between the pass for their bounds and the pass for their codes. One thread uses it at a time.
class HostQuantizer {
 public:
  /// Writes the rows of `part` from `from` to `to`. Throws InvalidArgument for weights that cannot
  /// be quantised.
  void write(const Input& input, const NamedMatrix& named, kernels::Part part, uint32_t from,
             uint32_t to, uint8_t* out);
  /// The result lasts until the next call.
  CellView peek(const Input& input, uint64_t offset, uint64_t size);

 private:
  struct Work;
  void write_rows(const Work& work, uint32_t top, uint32_t bottom);
  void write_strip(const Work& work, uint32_t top, uint32_t bottom, uint32_t left, uint32_t blocks);
  kernels::Tile stage(const Work& work, uint32_t top, uint32_t bottom, uint32_t left,
                      uint32_t columns);

  const Share* share_ = nullptr;
  std::unique_ptr<Source::Reader> reader_;  ///< Reads `share_`.
  Cell peeked_ = {};
  CellView view_;  ///< The bytes of `peeked_`.
  Buffer<uint8_t> turned_;
  Buffer<uint8_t> rounded_;
  Buffer<uint8_t> codes_;
  Buffer<kernels::Bounds> bounds_;
  Buffer<kernels::Scale> scales_;
};

/// Converts `count` floats to another type, rounding to nearest even.
void convert_floats(const uint8_t* from, kernels::Number given, size_t count, uint8_t* to,
                    kernels::Number wanted);

}  // namespace weightpulse
