#pragma once

#include "gpu/queue.h"

namespace weightpulse {

/// Where a GPU has the bytes of a cell, or the F32 values that a cast turns into them.
struct GpuCell {
  /// Rows of the cell. The first row starts at byte `offset` of the cell.
  struct Piece {
    gpu::Region rows;
    uint32_t offset;
  };

  Gpu* gpu = nullptr;
  const uint8_t* data = nullptr;
  gpu::Narrowing narrowing = gpu::Narrowing::kNone;
  std::vector<Piece> pieces = {};  ///< In place of `data`, for a tensor that is strided.
  /// In place of `data`, for a cell that quantising makes. The tasks' `out` and `size` are not set.
  std::vector<gpu::QuantizeTask> quantized = {};
  std::string_view name = {};  ///< Of the tensor that is quantised, for errors.

  /// Whether the cell's bytes have to be put together before they can be compared.
  bool is_gathered() const { return !pieces.empty() || !quantized.empty(); }
};

/// Compares regions on any GPUs, with one wait for each GPU however many regions there are.
class GpuComparison {
 public:
  struct Item {
    gpu::CompareTask task;  ///< `run` sets `task.fresh` and `task.list.data`.
    Gpu* holder;            ///< Holds `task.held`, which is dense and may be pinned memory.
    GpuCell fresh;
    size_t number;
    gpu::Memory memory = {};  ///< The allocation that holds `task.list`.
  };

  void add(Item item);
  /// Returns the items with their results, in no special order.
  std::vector<Item> run();

 private:
  GpuAccess access_;
  std::map<GpuContext*, std::vector<Item>> items_;
};

/// Copies cells on GPUs to the library's own memory, on the same GPU or pinned on the host.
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
