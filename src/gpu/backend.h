#pragma once

#include <weightpulse/bytes.h>

#include <memory>

#include "gpu/tasks.h"

/// The interface between the library and a plug-in that runs kernels on a GPU. The plug-in only
/// queues work. The library decides what to queue, and does all entropy coding.
namespace weightpulse::gpu {

using Stream = void*;
/// A point in a stream.
using Event = std::shared_ptr<void>;
/// GPU or pinned memory, which must be released only when no queued work uses it.
using Memory = std::shared_ptr<uint8_t>;

/// One GPU. Threads may share it. Only `wait` waits for the GPU. Calls throw IoError, which
/// may be OutOfMemory.
class Backend {
 public:
  virtual std::string name() const = 0;
  /// A stream that does not synchronise with any other stream. It lasts as long as the process.
  virtual Stream make_stream() = 0;
  virtual Event record(Stream stream) = 0;
  /// Later work on `stream` starts after `event`.
  virtual void follow(Stream stream, const Event& event) = 0;
  virtual void wait(Stream stream) = 0;

  /// The memory may be used once `stream` has got this far.
  virtual Memory allocate(Stream stream, size_t size) = 0;
  virtual Memory allocate_pinned(size_t size) = 0;
  /// Copies between the GPU's memory and pinned memory, in either direction.
  virtual void copy(Stream stream, void* to, const void* from, size_t size) = 0;

  /// Each `run` is one kernel launch, for at least one task. The tasks lie in the GPU's memory, and
  /// the kernel writes its results into them.
  virtual void run(Stream stream, std::span<CompareTask> tasks) = 0;
  virtual void run(Stream stream, std::span<ListTask> tasks) = 0;
  virtual void run(Stream stream, std::span<ApplyTask> tasks) = 0;
  virtual void run(Stream stream, std::span<CopyTask> tasks) = 0;
  virtual void run(Stream stream, std::span<PutTask> tasks) = 0;
  virtual void run(Stream stream, std::span<QuantizeTask> tasks) = 0;
  /// With `swap` the lists keep the old bits, so that a second call undoes the first.
  virtual void run(Stream stream, std::span<ScatterTask> tasks, bool swap) = 0;

 protected:
  ~Backend() = default;
};

/// What a plug-in exports. The symbol's name, kPluginSymbol, changes with every change to the
/// declarations in this file or in the headers that it includes.
struct Plugin {
  /// The number of GPUs. Throws NotFound, saying why, in place of returning 0.
  int (*count)();
  /// The result is never freed, since CUDA may shut down before the library does.
  Backend* (*open)(int index);
};
inline constexpr const char* kPluginSymbol = "weightpulse_plugin_3";

}  // namespace weightpulse::gpu
