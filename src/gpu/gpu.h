#pragma once

#include <weightpulse/device.h>

#include <atomic>
#include <map>
#include <shared_mutex>

#include "gpu/backend.h"

namespace weightpulse {

/// A backend, and the stream that its work goes on.
class Gpu final : public CudaDevice, public std::enable_shared_from_this<Gpu> {
 public:
  /// How many the plug-in finds. Throws NotFound if that is none.
  static int count();
  /// It is not checked against the CPU. Throws NotFound or IoError.
  static std::shared_ptr<Gpu> open(int index, gpu::Stream stream);
  /// As for `cuda_device`. It holds for every GPU of the process.
  static void make_room_with(void (*make_room)());
  /// Null for the host, and for any other device.
  static Gpu* of(Device* device) { return dynamic_cast<Gpu*>(device); }

  struct Shared;
  Gpu(Shared& shared, gpu::Stream stream, bool is_pinned = false)
      : shared_(shared), stream_(stream), is_pinned_(is_pinned) {}

  /// The same GPU for memory that the library owns, which is its own or the host's pinned memory.
  /// That uses no caller's stream, and lasts as long as the process.
  Gpu& keeper(bool is_pinned) const;
  bool is_pinned() const { return is_pinned_; }
  bool is_beside(const Gpu& other) const { return &shared_ == &other.shared_; }
  std::string name() const;
  std::shared_ptr<uint8_t> allocate(size_t size) const;

  /// Calls a method of the backend with the stream and `arguments`.
  template <typename Method, typename... Arguments>
  auto run(Method method, Arguments&&... arguments) const {
    const std::shared_lock lock = lock_awake();
    return (backend().*method)(stream_, std::forward<Arguments>(arguments)...);
  }

  void read(const StridedRows& from, MutableByteView out) override;
  void write(const StridedRows& to, ByteView bytes) override;
  void scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
               ByteView values) override;
  void use_stream(void* stream) override { stream_ = stream; }
  void suspend(bool is_suspended) override;

 private:
  gpu::Backend& backend() const;
  std::shared_lock<std::shared_mutex> lock_awake() const;

  Shared& shared_;
  std::atomic<gpu::Stream> stream_;
  const bool is_pinned_;
  mutable std::shared_mutex in_use_;
  bool is_suspended_ = false;
};

/// Bytes side by side. A backend only writes them if `data` may be written.
StridedRows flat_rows(const uint8_t* data, size_t size);
/// All of `rows`, which start `pitch` elements apart in their tensor, or with 0 end to end.
gpu::Region region_of(const StridedRows& rows, uint64_t pitch = 0);

}  // namespace weightpulse
