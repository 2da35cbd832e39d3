#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <weightpulse/error.h>

#include "cuda/runtime.h"

namespace weightpulse::gpu::runtime {
namespace {

void check(cudaError_t status, const std::string& what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next launch would otherwise report again.
  const std::string message = "the GPU could not " + what + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw IoError(message);
}

cudaStream_t of(Stream stream) { return static_cast<cudaStream_t>(stream); }

cudaStreamCaptureMode exchange_capture_mode(cudaStreamCaptureMode mode) {
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

/// Driver calls that save and restore a thread's context. The runtime API can only restore a GPU by
/// number: on a thread that had no context, that would start one on GPU 0, and every rank would
/// take memory there.
struct Driver {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  int (*get_context)(void**) = find<void**>("cuCtxGetCurrent");
  int (*set_context)(void*) = find<void*>("cuCtxSetCurrent");

  template <typename Argument>
  int (*find(const char* symbol) const)(Argument) {
    void* found = library != nullptr ? ::dlsym(library, symbol) : nullptr;
    if (found == nullptr) throw NotFound("there is no NVIDIA driver on this machine");
    return reinterpret_cast<int (*)(Argument)>(found);
  }
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

template <typename Free>
void free_quietly(int index, const Free& free) noexcept {
  try {
    const Scope scope(index);
    check(free(), "free something");
  } catch (const std::exception&) {
  }
}

}  // namespace

int count() {
  driver();
  int found = 0;
  const cudaError_t status = cudaGetDeviceCount(&found);
  if (status == cudaSuccess && found != 0) return found;
  throw NotFound("CUDA " + std::to_string(CUDART_VERSION / 1000) +
                 " finds no GPU that it can use: " +
                 cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
}

Scope::Scope(int index) {
  driver().get_context(&outer_);
  check(cudaSetDevice(index), "be selected");
  outer_capture_mode_ = exchange_capture_mode(cudaStreamCaptureModeRelaxed);
}

Scope::~Scope() {
  exchange_capture_mode(static_cast<cudaStreamCaptureMode>(outer_capture_mode_));
  driver().set_context(outer_);
}

std::string name(int index) {
  cudaDeviceProp properties = {};
  check(cudaGetDeviceProperties(&properties, index), "tell its name");
  return properties.name;
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  return stream;
}

void* record(Stream stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
  const cudaError_t status = cudaEventRecord(event, of(stream));
  if (status != cudaSuccess) cudaEventDestroy(event);
  check(status, "record an event");
  return event;
}

void follow(Stream stream, void* event) {
  check(cudaStreamWaitEvent(of(stream), static_cast<cudaEvent_t>(event)), "order its streams");
}

void wait(Stream stream) { check(cudaStreamSynchronize(of(stream)), "finish its work"); }

// Uses the stream-ordered allocator, since cudaFree would wait for the whole GPU, and so for other
// ranks' collectives.
uint8_t* allocate(Stream stream, size_t size) {
  void* data = nullptr;
  check(cudaMallocAsync(&data, size, of(stream)), "allocate " + std::to_string(size) + " bytes");
  return static_cast<uint8_t*>(data);
}

uint8_t* allocate_pinned(size_t size) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, size, cudaHostAllocPortable),
        "pin " + std::to_string(size) + " bytes of the host's memory");
  return static_cast<uint8_t*>(data);
}

void copy(Stream stream, void* to, const void* from, size_t size) {
  check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, of(stream)), "copy");
}

void free_event(int index, void* event) noexcept {
  free_quietly(index, [&] { return cudaEventDestroy(static_cast<cudaEvent_t>(event)); });
}

void free(int index, Stream stream, uint8_t* data) noexcept {
  free_quietly(index, [&] { return cudaFreeAsync(data, of(stream)); });
}

void free_pinned(int index, uint8_t* data, size_t /*size*/) noexcept {
  free_quietly(index, [&] { return cudaFreeHost(data); });
}

void check_launch() { check(cudaGetLastError(), "start a kernel"); }

}  // namespace weightpulse::gpu::runtime
