#pragma once

#include <weightpulse/bytes.h>

#include <memory>

#include "gpu/tasks.h"

/// The seam between the library and a plug-in that runs kernels on a GPU. The plug-in only queues
/// work. What to queue, and all entropy coding, stay on this side.
namespace weightpulse::gpu {

using Stream = void*;
/// A point in a stream.
using Event = std::shared_ptr<void>;
/// It must be dropped only when no queued work uses it.
using Memory = std::shared_ptr<uint8_t>;

/// One GPU. Threads may share it. Only `wait` waits for the GPU. Calls throw IoError, which
/// may be OutOfMemory.
class Backend {
 public:
  virtual std::string name() const = 0;
  /// A stream that waits for no other. It lasts as long as the process.
  virtual Stream make_stream() = 0;
  virtual Event record(Stream stream) = 0;
  /// Later work on `stream` starts after `event`.
  virtual void follow(Stream stream, const Event& event) = 0;
  virtual void wait(Stream stream) = 0;

  /// The memory may be used once `stream` has got this far.
  virtual Memory allocate(Stream stream, size_t size) = 0;
  virtual Memory allocate_pinned(size_t size) = 0;
  /// Between the GPU's memory and pinned memory.
  virtual void copy(Stream stream, void* to, const void* from, size_t size) = 0;

  /// Each is one launch of at least one task. The tasks lie in the GPU's memory, and get their
  /// results there.
  virtual void run(Stream stream, std::span<CompareTask> tasks) = 0;
  virtual void run(Stream stream, std::span<ListTask> tasks) = 0;
  virtual void run(Stream stream, std::span<ApplyTask> tasks) = 0;
  virtual void run(Stream stream, std::span<CopyTask> tasks) = 0;
  virtual void run(Stream stream, std::span<PutTask> tasks) = 0;
  /// With `swap` the lists keep the old bits, so that a second call undoes the first.
  virtual void run(Stream stream, std::span<ScatterTask> tasks, bool swap) = 0;

 protected:
  ~Backend() = default;
};

/// What a plug-in exports. Its name changes with every change to this file or to tasks.h.
struct Plugin {
  /// Throws NotFound, saying why, in place of returning 0.
  int (*count)();
  /// The result is never freed, since CUDA may shut down before the library does.
  Backend* (*open)(int index);
};
inline constexpr const char* kPluginSymbol = "weightpulse_plugin_2";

}  // namespace weightpulse::gpu
