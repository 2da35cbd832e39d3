#pragma once

#include "cuda/regions.h"

/// The kernels that only move bytes. Their threads share nothing.
namespace weightpulse::gpu {

/// Each warp takes one block of the list at a time.
struct ScatterKernel {
  struct Shared {};
  static constexpr uint32_t kBlocksPerTask = 4;
  static constexpr uint32_t kBlocksPerProcessor = 4;

  bool swap;  ///< The list keeps the old bits.

  WEIGHTPULSE_DEVICE void operator()(const ScatterTask& given, uint32_t block,
                                     Shared& /*shared*/) const {
    const ScatterTask task = given;
    each_thread([&](uint32_t me) {
      with_lane(task.list.width,
                [&](auto zero) { write<decltype(zero)>(task, block * kThreads + me); });
    });
  }

  template <typename T>
  WEIGHTPULSE_DEVICE void write(const ScatterTask& task, uint32_t thread) const {
    constexpr uint32_t kWarp = 32;
    const ChangeList& list = task.list;
    for (uint32_t b = thread / kWarp; b < list.blocks; b += kBlocksPerTask * kThreads / kWarp) {
      const uint32_t end = ends_of(list)[b];
      for (uint32_t i = (b == 0 ? 0 : ends_of(list)[b - 1]) + thread % kWarp; i < end; i += kWarp) {
        uint8_t* lane =
            address(task.to, (b * ChangeList::kBlockLanes + positions_of(list)[i]) * sizeof(T));
        const T value = values_of<T>(list)[i];
        if (swap) values_of<T>(list)[i] = get<T>(lane);
        set(lane, value);
      }
    }
  }
};

struct CopyKernel {
  struct Shared {
    CopyTask task;
  };
  static constexpr uint32_t kBlocksPerTask = 16;
  static constexpr uint32_t kBlocksPerProcessor = 4;

  WEIGHTPULSE_DEVICE void operator()(const CopyTask& given, uint32_t block, Shared& shared) const {
    each_thread([&](uint32_t me) {
      if (me == 0) shared.task = given;
    });
    const CopyTask& task = shared.task;
    each_thread([&](uint32_t me) {
      for (uint32_t at = (block * kThreads + me) * kChunkBytes; at < task.to.extent;
           at += kBlocksPerTask * kThreads * kChunkBytes)
        set_chunk(task.to, at, get_narrowed(task.from, at, task.narrowing));
    });
  }
};

struct PutKernel {
  struct Shared {};
  static constexpr uint32_t kBlocksPerTask = 64;
  static constexpr uint32_t kBlocksPerProcessor = 4;

  WEIGHTPULSE_DEVICE void operator()(const PutTask& task, uint32_t block,
                                     Shared& /*shared*/) const {
    each_thread([&](uint32_t me) {
      for (size_t i = block * kThreads + me; i < task.count; i += kBlocksPerTask * kThreads) {
        for (uint32_t byte = 0; byte < task.width; ++byte)
          task.data[task.positions[i] * task.width + byte] = task.values[i * task.width + byte];
      }
    });
  }
};

}  // namespace weightpulse::gpu
