#pragma once

#include "base/buffer.h"
#include "gpu/gpu.h"
#include "tensor/placement.h"
#include "tensor/schema.h"

namespace weightpulse {

/// Evenly spaced runs of a flat tensor, and where they lie in memory. Any box is a few of these.
struct StridedSlice {
  uint64_t first;  ///< The element at which the first run starts.
  uint64_t pitch;  ///< From one run's start to the next.
  StridedRows memory;
  Device* device;

  uint64_t bytes() const { return memory.rows * memory.columns * memory.width; }
  /// The element after the last.
  uint64_t end() const { return first + (memory.rows - 1) * pitch + memory.columns; }
  bool is_dense_in_tensor() const { return memory.rows == 1 || pitch == memory.columns; }
  /// Whether the slice holds byte `offset` of the tensor.
  bool holds(uint64_t offset) const;
  /// Where byte `offset` of the tensor lies in memory. The slice must hold that byte.
  uint8_t* address_of(uint64_t offset) const;
  /// The byte of `cell` at which the slice starts. The slice must lie in `cell`.
  uint64_t offset_in(const Cell& cell) const { return first * memory.width - cell.offset; }
  /// The slice must lie within one cell.
  gpu::Region region() const { return region_of(memory, pitch); }

  /// The slice's bytes, run after run: either in place, or copied to `scratch`.
  ByteView read(Buffer<uint8_t>& scratch) const;
  void write(ByteView bytes) const;
  /// Where lane `lane` of the result of `read` lies, in lanes from `memory.data`.
  uint64_t locate(uint64_t lane, unsigned lane_width) const;

  /// Picks the slice's bytes out of `cell_bytes`; `put_into` is the reverse. The slice must lie in
  /// `cell`.
  ByteView take_from(const Cell& cell, ByteView cell_bytes, Buffer<uint8_t>& scratch) const;
  void put_into(const Cell& cell, MutableByteView cell_bytes, ByteView bytes) const;
  /// The CRC remainder of the tensor up to `end()`, with `bytes` in this slice and zeros elsewhere.
  uint64_t remainder(ByteView bytes) const;
};

/// `box` must have passed `check_placement`, and its memory lies on `device`.
std::vector<StridedSlice> slices_of(const Placement& box, const TensorInfo& tensor, Device* device);

/// Cuts a slice where cells end, and calls `visit` with each piece and the number of its cell.
void cut_into_cells(const StridedSlice& slice,
                    const std::function<void(uint64_t, const StridedSlice&)>& visit);

}  // namespace weightpulse
