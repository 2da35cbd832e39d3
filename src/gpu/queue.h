#pragma once

#include <algorithm>
#include <utility>

#include "gpu/gpu.h"

namespace weightpulse {

/// Permission to use the memory of some GPUs, which cannot be suspended while the GpuAccess lives.
/// It holds locks, so it belongs to the thread that made it, but any thread may make queues from
/// it.
class GpuAccess {
 public:
  GpuAccess() = default;
  explicit GpuAccess(Gpu& gpu) { add(gpu); }

  /// Records how far the stream of the memory's owner has got. The library's work starts after that
  /// point, and never waits for what the owner queues later. Throws Conflict if `gpu` is suspended.
  void add(Gpu& gpu);

 private:
  friend class GpuQueue;
  struct Entry {
    std::shared_lock<std::shared_mutex> awake;
    gpu::Event start;
  };
  std::map<const Gpu*, Entry> entries_;
};

/// Values that have a place in a queue's buffers, both on the host and on the GPU.
template <typename T>
struct Mirrored {
  std::span<T> on_host;
  std::span<T> on_gpu;
};

/// Work on one of the library's own streams. One thread at a time may use a queue. Only `wait`,
/// `begin` and the destructor wait for the GPU, and only if work is queued.
class GpuQueue {
 public:
  /// The buffers have at least this size, and grow if `begin` needs more.
  static constexpr size_t kBufferBytes = 4 << 20;

  explicit GpuQueue(GpuContext& context, const GpuAccess& access = {});
  GpuQueue(const GpuQueue&) = delete;
  GpuQueue& operator=(const GpuQueue&) = delete;
  ~GpuQueue();

  GpuContext& context() const { return context_; }
  /// Later work starts after the points that `access` recorded in the owners' streams.
  void follow(const GpuAccess& access);
  /// Later work starts after all that `other` has queued so far.
  void follow(const GpuQueue& other);
  void wait();
  /// As `wait`, but the same single wait also covers the `others`.
  void wait_with(const std::vector<GpuQueue*>& others);

  /// The queue keeps the memory alive until its next wait.
  gpu::Memory allocate(size_t size);
  void copy(void* to, const void* from, size_t size);
  template <typename Task, typename... Options>
  void run(std::span<Task> on_gpu, Options... options) {
    if (on_gpu.empty()) return;
    is_busy_ = true;
    context_.backend().run(channel_.stream, on_gpu, options...);
  }

  /// The room that `count` values take in the buffers.
  template <typename T>
  static constexpr size_t room_for(size_t count) {
    return (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
  }
  /// Waits, empties the buffers, and grows them to at least `room` bytes.
  void begin(size_t room);
  /// As `begin` without the wait, for buffers that no queued work uses.
  void make_room(size_t room);
  template <typename T>
  Mirrored<T> place(size_t count) {
    const size_t at = claim(room_for<T>(count));
    return {{reinterpret_cast<T*>(channel_.on_host.get() + at), count},
            {reinterpret_cast<T*>(channel_.on_gpu.get() + at), count}};
  }
  template <typename Values>
  auto place_copy(const Values& values) {
    const auto placed = place<std::ranges::range_value_t<Values>>(values.size());
    std::ranges::copy(values, placed.on_host.begin());
    return placed;
  }
  template <typename T>
  void send(const Mirrored<T>& values) {
    copy(values.on_gpu.data(), values.on_host.data(), values.on_host.size_bytes());
  }
  template <typename T>
  void receive(const Mirrored<T>& values) {
    copy(values.on_host.data(), values.on_gpu.data(), values.on_host.size_bytes());
  }
  /// Each moves everything that has been placed in the buffers, in a single copy.
  void send_all() { copy(channel_.on_gpu.get(), channel_.on_host.get(), used_); }
  void receive_all() { copy(channel_.on_host.get(), channel_.on_gpu.get(), used_); }

  /// Calls `begin`, sends `tasks` to the GPU and runs them.
  template <typename Task>
  Mirrored<Task> start(const std::vector<Task>& tasks) {
    begin(room_for<Task>(tasks.size()));
    const Mirrored<Task> placed = place_copy(tasks);
    send(placed);
    run(placed.on_gpu);
    return placed;
  }

  /// For both, the region must have no gaps between rows. The result of `read` lasts until `begin`.
  ByteView read(const gpu::Region& from);
  void write(const gpu::Region& to, ByteView bytes);

 private:
  static constexpr size_t kAlignment = 16;
  size_t claim(size_t room);

  GpuContext& context_;
  GpuContext::Channel channel_;
  size_t used_ = 0;
  bool is_busy_ = false;
  std::vector<gpu::Memory> in_use_;
};

/// A queue for each GPU that one thread needs.
class GpuQueues {
 public:
  explicit GpuQueues(const GpuAccess& access) : access_(&access) {}

  GpuQueue& operator[](GpuContext& context) {
    return queues_.try_emplace(&context, context, *access_).first->second;
  }
  void wait() {
    for (auto& [context, queue] : queues_) queue.wait();
  }

 private:
  const GpuAccess* access_;
  std::map<GpuContext*, GpuQueue> queues_;
};

}  // namespace weightpulse
