#pragma once

#include "gpu/queue.h"

namespace weightpulse {

/// A pass over any amount of memory on one GPU, which is all queued at once and waited for once.
///
/// Bytes that are pinned on the host or strided pass through two *windows* on the GPU. Two queues
/// take turns, each with its own window, so that one queue runs kernels while the other copies, and
/// the bus is never idle. What a window holds at one time is a *load*.
class GpuPipeline {
 public:
  /// All the loads together will need this much `room`.
  GpuPipeline(GpuContext& context, const GpuAccess& access, uint64_t room);
  /// The room that `size` bytes take in a window.
  static size_t room_for(size_t size) { return GpuQueue::room_for<uint8_t>(size) + kPadding; }

  /// The pipeline keeps the memory alive until `wait`.
  gpu::Memory allocate(size_t size) { return first_.allocate(size); }

  /// Starts a group of calls that share one load, and need this much `room` in its window.
  void begin(size_t room);
  /// Each returns a place in the current window. `bring` copies `pinned` to the place before the
  /// load's tasks run, and `take_to` copies the place to `pinned` afterwards.
  uint8_t* scratch(size_t size);
  uint8_t* bring(uint8_t* pinned, size_t size) {
    return stretch(loads_.back().inward, pinned, size);
  }
  uint8_t* take_to(uint8_t* pinned, size_t size) {
    return stretch(loads_.back().outward, pinned, size);
  }
  /// A load's comparisons run after its other tasks. `name` must last until `wait`.
  void add(const gpu::QuantizeTask& task, std::string_view name);
  void add(const gpu::CopyTask& task);
  void add(const gpu::CompareTask& task);

  void start();
  /// Returns the comparisons with their results, in the order in which they were added. Throws
  /// InvalidArgument for weights that could not be quantised.
  std::span<const gpu::CompareTask> wait();

 private:
  static constexpr size_t kWindowBytes = 64 << 20;
  /// A snapshot's padding between tensors is below this size, and is copied along with the tensors.
  static constexpr size_t kPadding = 64;

  /// Bytes that cross the bus in one copy.
  struct Stretch {
    uint8_t* pinned;
    uint8_t* in_window;
    size_t size;
  };
  struct Load {
    uint8_t* window;
    size_t used = 0;
    size_t quantizations = 0;
    size_t copies = 0;
    size_t comparisons = 0;
    std::vector<Stretch> inward = {};
    std::vector<Stretch> outward = {};
  };
  uint8_t* stretch(std::vector<Stretch>& stretches, uint8_t* pinned, size_t size);

  GpuQueue first_;
  GpuQueue second_;  ///< Destroyed first, since it uses memory that `first_` keeps alive.
  size_t window_size_;
  uint8_t* windows_ = nullptr;
  std::vector<Load> loads_;
  std::vector<gpu::QuantizeTask> quantizations_;
  std::vector<std::string_view> names_;  ///< For each of `quantizations_`.
  std::vector<gpu::CopyTask> copies_;
  std::vector<gpu::CompareTask> comparisons_;
  std::span<const gpu::CompareTask> results_;
  std::span<const gpu::QuantizeTask> quantized_;
};

/// Throws InvalidArgument, which says that the tensor `name` cannot be quantised.
[[noreturn]] void throw_unfit(std::string_view name);

}  // namespace weightpulse
