#pragma once

#include "gpu/queue.h"

namespace weightpulse {

/// Where a GPU has the bytes of a cell, or the F32 values that a cast turns into them.
struct GpuCell {
  /// Rows of the cell, the first of which starts at byte `offset` of it.
  struct Piece {
    gpu::Region rows;
    uint32_t offset;
  };

  Gpu* gpu = nullptr;
  const uint8_t* data = nullptr;
  gpu::Narrowing narrowing = gpu::Narrowing::kNone;
  std::vector<Piece> pieces = {};  ///< In place of `data`, for a tensor that is strided.
};

/// Compares regions on any GPUs. However many there are, it waits once for each GPU.
class GpuComparison {
 public:
  struct Item {
    gpu::CompareTask task;  ///< `run` gives it its `fresh`, and its list's `data`.
    Gpu* holder;            ///< Of `task.held`, which is dense. It may be pinned memory.
    GpuCell fresh;
    size_t number;
    gpu::Memory memory = {};  ///< `task.list` lies within this.
  };

  void add(Item item);
  /// Returns the items with their results, in no special order.
  std::vector<Item> run();

 private:
  GpuAccess access_;
  std::map<GpuContext*, std::vector<Item>> items_;
};

/// Copies cells on GPUs to memory that the library owns, there or pinned for them.
class GpuFill {
 public:
  void add(GpuCell from, const Gpu& keeper, MutableByteView to);
  void run();

 private:
  struct Item {
    GpuCell from;
    MutableByteView to;
    bool is_pinned;
  };
  GpuAccess access_;
  std::map<GpuContext*, std::vector<Item>> items_;
};

}  // namespace weightpulse
