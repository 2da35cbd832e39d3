#pragma once

#include "gpu/queue.h"

namespace weightpulse {

/// Compares regions on any GPUs. However many there are, it waits once for each GPU.
class GpuComparison {
 public:
  struct Item {
    gpu::CompareTask task;
    Gpu* holder;  ///< Of `task.held`, which must be dense if this is pinned memory.
    size_t number;
    gpu::Memory memory = {};  ///< `task.list` lies within this.
  };

  /// `runner` has the task's `fresh`. The list gets its `data` from `run`.
  void add(Gpu& runner, Item item);
  /// Returns the items with their results, in no special order.
  std::vector<Item> run();

 private:
  GpuAccess access_;
  std::map<GpuContext*, std::vector<Item>> items_;
};

/// Copies dense bytes on GPUs to memory that the library owns, there or pinned for them.
class GpuFill {
 public:
  void add(Gpu& from, const Gpu& to, const gpu::CopyTask& task);
  void run();

 private:
  GpuAccess access_;
  std::map<std::pair<GpuContext*, bool>, std::vector<gpu::CopyTask>> tasks_;  ///< By `is_pinned`.
};

}  // namespace weightpulse
