#pragma once

#include "gpu/backend.h"

/// All that the backend asks of CUDA beside Thrust. The tests have a strict stand-in for it.
/// Calls throw IoError, and but for `count` need a Scope.
namespace weightpulse::gpu::runtime {

/// As Plugin::count.
int count();

/// Makes a GPU this thread's own, and keeps its calls from spoiling a CUDA graph that another
/// thread is capturing. Afterwards it gives the thread back what it had.
class Scope {
 public:
  explicit Scope(int index);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  void* outer_ = nullptr;
  [[maybe_unused]] int outer_capture_mode_ = 0;
};

std::string name(int index);
Stream make_stream();

/// The memory may be used once `stream` has got this far.
uint8_t* allocate(size_t size, Stream stream);
uint8_t* allocate_pinned(size_t size);
/// It takes its own Scope. A failure, as at exit, only leaves the memory to the process.
void release(int index, uint8_t* data, bool is_pinned, Stream stream) noexcept;

/// Queues a copy between the GPU's memory and pinned memory.
void copy(void* to, const void* from, size_t size, Stream stream);
void synchronize(Stream stream);

}  // namespace weightpulse::gpu::runtime
