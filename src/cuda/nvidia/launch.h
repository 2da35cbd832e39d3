#pragma once

#include <thrust/system/cuda/execution_policy.h>
#include <thrust/system_error.h>
#include <weightpulse/error.h>

#include "cuda/runtime.h"

namespace weightpulse::gpu::runtime {

/// Hands CUB the same memory each time, which the order of the stream makes safe.
struct FixedAllocator {
  using value_type = char;
  MutableByteView memory;

  char* allocate(size_t size) const {
    if (size > memory.size())
      throw IoError("a scan on the GPU needs more memory than it was given");
    return reinterpret_cast<char*>(memory.data());
  }
  void deallocate(char* /*data*/, size_t /*size*/) const {}
};

/// Queues the Thrust algorithms that `body` calls with the policy that it is given.
template <typename Body>
void launch(Stream stream, MutableByteView scratch, Body body) {
  FixedAllocator allocator = {scratch};
  try {
    body(thrust::cuda::par_nosync(allocator).on(static_cast<cudaStream_t>(stream)));
  } catch (const thrust::system_error& error) {
    throw IoError(std::string("the GPU could not start a pass: ") + error.what());
  }
}

}  // namespace weightpulse::gpu::runtime
