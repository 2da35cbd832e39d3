#pragma once

#include "codec/changes.h"
#include "tensor/strided_slice.h"

namespace weightpulse {

/// Writes edits through slices. It belongs to one thread, and gathers a device's changes into
/// batches of bounded size.
class Scatter {
 public:
  /// `start` is the address of the box that `slice` was cut from.
  void add(const StridedSlice& slice, uint8_t* start, const Edit& edit);
  /// Both write a cell that lies in several `slices`. For `changes`, they must be on the host.
  void add(const Cell& cell, std::span<const StridedSlice> slices, const Changes& changes);
  void add(const Cell& cell, std::span<const StridedSlice> slices, ByteView bytes);
  /// Sends the last batch.
  void flush();

 private:
  Buffer<uint32_t> lanes_;
  Buffer<uint8_t> scratch_;
  Device* device_ = nullptr;
  uint8_t* start_ = nullptr;
  unsigned width_ = 1;
  Buffer<int64_t> positions_;
  Buffer<uint8_t> values_;
};

}  // namespace weightpulse
