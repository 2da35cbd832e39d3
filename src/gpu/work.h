#pragma once

#include <functional>

#include "gpu/gpu.h"

namespace weightpulse {

/// Changes that wait on GPUs to be written.
class GpuEdits {
 public:
  /// Gets lanes of a task's region, in any order, and their new bits.
  using Visit = std::function<void(const gpu::Task&, std::span<const uint32_t>, ByteView)>;

  /// `gpu` is the one whose stream will write them.
  void add(Gpu& gpu, gpu::Kept kept);
  void append(GpuEdits more);
  bool empty() const { return kept_.empty(); }

  void write() const { scatter(false); }
  /// Writes the new bits and keeps the old ones, so that a second call undoes the first.
  void swap() { scatter(true); }
  /// Brings those of the tasks with this `number` to the host.
  void list(size_t number, const Visit& visit) const;

 private:
  void scatter(bool swap) const;

  std::map<std::shared_ptr<Gpu>, std::vector<gpu::Kept>> kept_;
};

/// Tasks for any GPUs, which are then run in batches.
class GpuWork {
 public:
  /// `holder` is where `item.task.held` lies, if that is not on `runner` and its stream.
  void add(Gpu& runner, gpu::Item item, Gpu* holder = nullptr);

  void fill();
  /// Both return the items with their results, and leave the changes in any `edits`.
  std::vector<gpu::Item> compare(GpuEdits* edits) { return run(&gpu::Backend::compare, edits); }
  std::vector<gpu::Item> locate(GpuEdits* edits) { return run(&gpu::Backend::locate, edits); }

 private:
  using Pass = size_t (gpu::Backend::*)(gpu::Stream, std::span<gpu::Item>, gpu::Kept*);
  std::vector<gpu::Item> run(Pass pass, GpuEdits* edits);

  std::map<std::pair<Gpu*, Gpu*>, std::vector<gpu::Item>> items_;  ///< By runner and holder.
};

}  // namespace weightpulse
