#pragma once

#include "gpu/backend.h"

namespace weightpulse::gpu {

/// Of every kernel's blocks.
inline constexpr uint32_t kThreads = 256;

/// All that the backend asks of CUDA beside block.h. The tests have a strict stand-in for it.
/// Calls throw IoError, and but for `count` and those that free they need a Scope.
namespace runtime {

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

// These are as in Backend.
std::string name(int index);
Stream make_stream();
void* record(Stream stream);
void follow(Stream stream, void* event);
void wait(Stream stream);
uint8_t* allocate(Stream stream, size_t size);
uint8_t* allocate_pinned(size_t size);
void copy(Stream stream, void* to, const void* from, size_t size);

// A failure of these, as at exit, only leaves the thing to the process.
void free_event(int index, void* event) noexcept;
void free(int index, Stream stream, uint8_t* data) noexcept;
void free_pinned(int index, uint8_t* data, size_t size) noexcept;

/// Throws if this thread's last launch failed.
void check_launch();

}  // namespace runtime
}  // namespace weightpulse::gpu
