#pragma once

#include <weightpulse/device.h>

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "gpu/backend.h"

namespace weightpulse {

/// What a process has of one GPU. It is never freed. Threads may share it.
class GpuContext {
 public:
  /// A stream of the library's own, and two buffers of one size between which it copies.
  struct Channel {
    gpu::Stream stream;
    size_t size = 0;
    gpu::Memory on_host = {};
    gpu::Memory on_gpu = {};
  };

  explicit GpuContext(gpu::Backend& backend) : backend_(backend) {}

  /// As for `cuda_device`. It holds for every GPU of the process.
  static void make_room_with(void (*make_room)());

  gpu::Backend& backend() const { return backend_; }
  /// As Backend::allocate, but on a full GPU it has the framework make room and tries once more.
  gpu::Memory allocate(gpu::Stream stream, size_t size) const;
  gpu::Memory allocate_pinned(size_t size) const;
  /// Pinned memory that is kept for the next borrower of its size, up to 1 GiB in all. Pinning and
  /// unpinning hold up the process's other work on the GPU.
  gpu::Memory borrow_pinned(size_t size);

  /// An idle channel, or a new one. Only an idle one may be given back.
  Channel take_channel();
  void give_back(Channel channel);

 private:
  gpu::Backend& backend_;
  std::mutex mutex_;
  std::vector<Channel> idle_;
  std::multimap<size_t, gpu::Memory> spare_pinned_;
  size_t spare_bytes_ = 0;
};

/// Memory on one GPU, and the stream on which its owner uses it.
class Gpu final : public CudaDevice, public std::enable_shared_from_this<Gpu> {
 public:
  enum class Kind : uint8_t {
    kCallers,  ///< The caller's tensors.
    kOwn,      ///< The library's memory on the GPU, which no caller's stream uses.
    kPinned,   ///< The library's memory on the host, pinned for the GPU.
  };

  /// How many the plug-in finds. Throws NotFound if that is none.
  static int count();
  /// It is not checked against the CPU. Throws NotFound or IoError.
  static std::shared_ptr<Gpu> open(int index, gpu::Stream stream);
  /// Null for the host, and for any other device.
  static Gpu* of(Device* device) { return dynamic_cast<Gpu*>(device); }

  struct Shared;
  Gpu(Shared& shared, Kind kind, gpu::Stream stream = nullptr)
      : shared_(shared), kind_(kind), stream_(stream) {}

  GpuContext& context() const;
  /// The same GPU for the library's own memory. It lasts as long as the process.
  Gpu& keeper(bool is_pinned) const;
  bool is_pinned() const { return kind_ == Kind::kPinned; }
  bool is_beside(const Gpu& other) const { return &shared_ == &other.shared_; }
  /// Of a keeper. The memory may be used at once.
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

/// Bytes side by side. A backend only writes them if `data` may be written.
StridedRows flat_rows(const uint8_t* data, size_t size);
/// All of `rows`, which start `pitch` elements apart in their tensor, or with 0 end to end.
gpu::Region region_of(const StridedRows& rows, uint64_t pitch = 0);
gpu::Region flat_region(const uint8_t* data, size_t size);

}  // namespace weightpulse
