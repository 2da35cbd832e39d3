#pragma once

#include <bit>
#include <cstring>
#include <functional>
#include <memory>

#include "cuda/runtime.h"

/// Runs the kernels of src/cuda on the CPU; see src/cuda/nvidia/block.h. A phase is a loop over the
/// threads. Its direction alternates, so that a phase which leans on the order of threads fails.
namespace weightpulse::gpu {

#define WEIGHTPULSE_DEVICE inline
#define WEIGHTPULSE_DEVICE_RARE inline
#define WEIGHTPULSE_UNROLL _Pragma("GCC unroll 32")
#define WEIGHTPULSE_NO_UNROLL

template <typename T>
struct PerThread {
  T values[kThreads] = {};
  T& operator[](uint32_t thread) { return values[thread]; }
};

// Only one thread runs kernels at a time.
inline uint32_t thread_order = 0;
struct PhaseHook {
  void (*work)(void*);
  void* argument;
};
inline PhaseHook before_each_phase = {};

template <typename Phase>
void each_thread(const Phase& phase) {
  if (before_each_phase.work != nullptr) before_each_phase.work(before_each_phase.argument);
  const uint32_t order = thread_order;
  for (uint32_t thread = 0; thread < kThreads; ++thread) phase(thread ^ order);
}

template <typename Count>
uint32_t exclusive_sum(uint32_t (&sums)[kThreads], const Count& count) {
  uint32_t total = 0;
  for (uint32_t thread = 0; thread < kThreads; ++thread) {
    sums[thread] = total;
    total += count(thread);
  }
  return total;
}

inline uint32_t count_ones(uint32_t bits) { return std::popcount(bits); }
inline uint32_t byte_of(uint32_t word, uint32_t i) { return word >> (8 * i) & 0xFF; }

template <typename T>
T load_global(const T* from) {
  return *from;
}

namespace runtime {
void enqueue_kernel(Stream stream, std::function<void()> work);
}

template <typename Kernel, typename Task>
void launch(Stream stream, const Kernel& kernel, std::span<Task> tasks) {
  runtime::enqueue_kernel(stream, [=] {
    const auto shared = std::make_unique<typename Kernel::Shared>();
    for (Task& task : tasks) {
      for (uint32_t block = 0; block < Kernel::kBlocksPerTask; ++block) {
        std::memset(static_cast<void*>(shared.get()), 0xA5, sizeof(*shared));
        thread_order ^= kThreads - 1;
        kernel(task, block, *shared);
      }
    }
  });
}

}  // namespace weightpulse::gpu
