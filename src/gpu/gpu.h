#pragma once

#include <weightpulse/device.h>

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "gpu/backend.h"

namespace weightpulse {

/// A process's streams and buffers for one GPU. A context is never freed, and threads may share it.
class GpuContext {
 public:
  /// A stream of the library's own, with host and GPU buffers of equal size to copy between.
  struct Channel {
    gpu::Stream stream;
    size_t size = 0;
    gpu::Memory on_host = {};
    gpu::Memory on_gpu = {};
  };

  explicit GpuContext(gpu::Backend& backend) : backend_(backend) {}

  /// Sets the `make_room` callback of `cuda_device`, for every GPU of the process.
  static void make_room_with(void (*make_room)());

  gpu::Backend& backend() const { return backend_; }
  /// As Backend::allocate, but on a full GPU calls the `make_room` callback and tries once more.
  gpu::Memory allocate(gpu::Stream stream, size_t size) const;
  gpu::Memory allocate_pinned(size_t size) const;
  /// Pinned memory that, once released, is kept for the next request of the same size, up to 1 GiB
  /// in all. Pinning and unpinning would stall the process's other work on the GPU.
  gpu::Memory borrow_pinned(size_t size);

  /// An idle channel, or a new one. A channel may be given back only when it has no queued work.
  Channel take_channel();
  void give_back(Channel channel);

 private:
  gpu::Backend& backend_;
  std::mutex mutex_;
  std::vector<Channel> idle_;
  std::multimap<size_t, gpu::Memory> spare_pinned_;
  size_t spare_bytes_ = 0;
};

/// Memory on one GPU, and the stream on which the memory's owner uses it.
class Gpu final : public CudaDevice, public std::enable_shared_from_this<Gpu> {
 public:
  enum class Kind : uint8_t {
    kCallers,  ///< The caller's tensors.
    kOwn,      ///< The library's memory on the GPU, which no caller's stream uses.
    kPinned,   ///< The library's memory on the host, pinned for the GPU.
  };

  /// How many GPUs the plug-in finds. Throws NotFound if there are none.
  static int count();
  /// Unlike `cuda_device`, does not check the GPU against the CPU. Throws NotFound or IoError.
  static std::shared_ptr<Gpu> open(int index, gpu::Stream stream);
  /// Null for the host, and for any other device.
  static Gpu* of(Device* device) { return dynamic_cast<Gpu*>(device); }

  struct Shared;
  Gpu(Shared& shared, Kind kind, gpu::Stream stream = nullptr)
      : shared_(shared), kind_(kind), stream_(stream) {}

  GpuContext& context() const;
  /// The *keeper*: the Gpu object that stands for the library's own memory on this GPU, or pinned
  /// for this GPU. A keeper lasts as long as the process.
  Gpu& keeper(bool is_pinned) const;
  bool is_pinned() const { return kind_ == Kind::kPinned; }
  bool is_beside(const Gpu& other) const { return &shared_ == &other.shared_; }
  /// Call only on a `keeper`. The memory may be used at once.
  gpu::Memory allocate(size_t size) const;

  void read(const StridedRows& from, MutableByteView out) override;
  void write(const StridedRows& to, ByteView bytes) override;
  void scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
               ByteView values) override;
  void use_stream(void* stream) override { stream_ = stream; }
  void suspend(bool is_suspended) override;

 private:
  friend class GpuAccess;

  Shared& shared_;
  const Kind kind_;
  std::atomic<gpu::Stream> stream_;
  std::shared_mutex in_use_;
  bool is_suspended_ = false;
};

/// `size` contiguous bytes as one row. Write through the result only if `data` is writable.
StridedRows flat_rows(const uint8_t* data, size_t size);
/// `rows` as a Region. The rows start `pitch` elements apart in their tensor; 0 means end to end.
gpu::Region region_of(const StridedRows& rows, uint64_t pitch = 0);
gpu::Region flat_region(const uint8_t* data, size_t size);

}  // namespace weightpulse
