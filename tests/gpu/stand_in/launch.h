#pragma once

#include <thrust/system/cpp/execution_policy.h>

#include <functional>

#include "cuda/runtime.h"

namespace weightpulse::gpu::runtime {

void enqueue(Stream stream, std::function<void()> work);

template <typename Body>
void launch(Stream stream, MutableByteView /*scratch*/, Body body) {
  enqueue(stream, [body] { body(thrust::cpp::par); });
}

}  // namespace weightpulse::gpu::runtime
