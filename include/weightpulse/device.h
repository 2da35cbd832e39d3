#pragma once

#include <weightpulse/bytes.h>

#include <memory>

namespace weightpulse {

#pragma GCC visibility push(default)

/// Rows of elements of `width` bytes. Strides count elements.
struct StridedRows {
  uint8_t* data;
  unsigned width;
  uint64_t rows;
  uint64_t columns;
  uint64_t row_stride;
  uint64_t column_stride;

  bool is_dense() const { return column_stride == 1 && (rows == 1 || row_stride == columns); }
};

/// Memory that the host cannot address. With these three calls, the library can take a tensor on
/// any device, by reading the tensor to the host piece by piece. The calls come from any thread,
/// each must finish its work before returning, and none moves more than 16 MiB.
class Device {
 public:
  virtual ~Device() = default;

  /// Copies the elements to `out`, row by row.
  virtual void read(const StridedRows& from, MutableByteView out) = 0;
  /// Copies `bytes` into the elements, row by row.
  virtual void write(const StridedRows& to, ByteView bytes) = 0;
  /// Puts value i, of `width` bytes, at `data + positions[i] * width`.
  virtual void scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
                       ByteView values) = 0;
};

/// An NVIDIA GPU. The library compares, hashes and patches tensors on the GPU itself, and moves
/// only the changes. Calls throw IoError when the GPU fails, and OutOfMemory when its memory is
/// full.
class CudaDevice : public Device {
 public:
  /// Sets the `cudaStream_t` on which the caller uses the tensors. The library works on streams of
  /// its own; each pass starts after the work that is queued on the caller's stream at that time.
  virtual void use_stream(void* stream) = 0;
  /// Suspends or resumes the device, after waiting for any pass that is under way. While the device
  /// is suspended, as when an engine has unmapped its weights, calls that need them throw Conflict.
  virtual void suspend(bool is_suspended) = 0;
};

/// Loads the CUDA plug-in, and at a GPU's first use checks it against the CPU. Throws NotFound if
/// there is no plug-in, driver or such GPU, and IoError if the check fails. After OutOfMemory,
/// a later call checks again.
/// From then on, an allocation that fails on any GPU calls `make_room`, from any thread, and is
/// tried once more. `make_room` should empty the framework's cache, and must not call this library.
std::shared_ptr<CudaDevice> cuda_device(int index, void* stream = nullptr,
                                        void (*make_room)() = nullptr);

#pragma GCC visibility pop

}  // namespace weightpulse
