#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/runtime.h"

/// How a kernel runs on a block of threads. A kernel is a series of *phases*: every thread runs the
/// phase, and then all meet at a barrier. The code between phases must be the same for all threads.
/// The tests have another version of this file, in which a phase is a loop.
namespace weightpulse::gpu {

#define WEIGHTPULSE_DEVICE __device__ __forceinline__
#define WEIGHTPULSE_DEVICE_RARE __device__ __noinline__ inline
#define WEIGHTPULSE_UNROLL _Pragma("unroll")
#define WEIGHTPULSE_NO_UNROLL _Pragma("unroll 1")

/// A value that each thread keeps from phase to phase.
template <typename T>
struct PerThread {
  T value = {};
  WEIGHTPULSE_DEVICE T& operator[](uint32_t /*thread*/) { return value; }
};

template <typename Phase>
WEIGHTPULSE_DEVICE void each_thread(const Phase& phase) {
  phase(threadIdx.x);
  __syncthreads();
}

/// A phase that gives each thread the sum of `count` over the threads before it. Returns the total.
template <typename Count>
WEIGHTPULSE_DEVICE uint32_t exclusive_sum(uint32_t (&sums)[kThreads], const Count& count) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  uint32_t total = 0;
  uint32_t before = 0;
  Scan(storage).ExclusiveSum(count(threadIdx.x), before, total);
  sums[threadIdx.x] = before;
  __syncthreads();
  return total;
}

WEIGHTPULSE_DEVICE uint32_t count_ones(uint32_t bits) { return __popc(bits); }
WEIGHTPULSE_DEVICE uint32_t byte_of(uint32_t word, uint32_t i) {
  return __byte_perm(word, 0, 0x4440 + i);
}

/// Tells the compiler that an address which came from shared memory is in global memory.
template <typename T>
WEIGHTPULSE_DEVICE T load_global(const T* from) {
  __builtin_assume(__isGlobal(from));
  return *from;
}

template <typename Kernel, typename Task>
__global__ void __launch_bounds__(kThreads, Kernel::kBlocksPerProcessor)
    run_kernel(const Kernel kernel, Task* tasks) {
  __shared__ typename Kernel::Shared shared;
  kernel(tasks[blockIdx.x], blockIdx.y, shared);
}

/// Queues Kernel::kBlocksPerTask blocks for each task.
template <typename Kernel, typename Task>
void launch(Stream stream, const Kernel& kernel, std::span<Task> tasks) {
  const dim3 grid(tasks.size(), Kernel::kBlocksPerTask);
  run_kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(kernel, tasks.data());
  runtime::check_launch();
}

}  // namespace weightpulse::gpu
