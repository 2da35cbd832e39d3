#pragma once

#include "gpu/backend.h"

namespace weightpulse::gpu {

/// The number of threads in a block, for every kernel.
inline constexpr uint32_t kThreads = 256;

/// All that the backend asks of CUDA beside block.h. The tests have a strict stand-in for these
/// calls. The calls throw IoError, and need a Scope, except for `count` and the `free` functions.
namespace runtime {

/// As Plugin::count.
int count();

/// Selects a GPU for this thread, and keeps the thread's calls from spoiling a CUDA graph that
/// another thread is capturing. The destructor restores the thread's context and capture mode.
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

// These ignore failures, as happen at exit: the resource then lasts until the process ends.
void free_event(int index, void* event) noexcept;
void free(int index, Stream stream, uint8_t* data) noexcept;
void free_pinned(int index, uint8_t* data, size_t size) noexcept;

/// Throws if this thread's last launch failed.
void check_launch();

}  // namespace runtime
}  // namespace weightpulse::gpu
