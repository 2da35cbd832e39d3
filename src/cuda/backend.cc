#include "cuda/compare.h"
#include "cuda/listing.h"
#include "cuda/quantize.h"
#include "cuda/writing.h"

namespace weightpulse::gpu {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : index_(index) {
    const runtime::Scope scope(index_);
    name_ = runtime::name(index_);
    own_stream_ = runtime::make_stream();
    const Memory computed = allocate_pinned(sizeof(CrcTables));
    tables_ = allocate(own_stream_, sizeof(CrcTables));
    reinterpret_cast<CrcTables*>(computed.get())->compute();
    runtime::copy(own_stream_, tables_.get(), computed.get(), sizeof(CrcTables));
    runtime::wait(own_stream_);
  }

  std::string name() const override { return name_; }
  Stream make_stream() override { return on_gpu(runtime::make_stream); }
  Event record(Stream stream) override {
    return {on_gpu(runtime::record, stream),
            [index = index_](void* event) { runtime::free_event(index, event); }};
  }
  void follow(Stream stream, const Event& event) override {
    on_gpu(runtime::follow, stream, event.get());
  }
  void wait(Stream stream) override { on_gpu(runtime::wait, stream); }

  Memory allocate(Stream stream, size_t size) override {
    return {
        on_gpu(runtime::allocate, stream, size),
        [index = index_, own = own_stream_](uint8_t* data) { runtime::free(index, own, data); }};
  }
  Memory allocate_pinned(size_t size) override {
    return {on_gpu(runtime::allocate_pinned, size),
            [index = index_, size](uint8_t* data) { runtime::free_pinned(index, data, size); }};
  }
  void copy(Stream stream, void* to, const void* from, size_t size) override {
    on_gpu(runtime::copy, stream, to, from, size);
  }

  void run(Stream stream, std::span<CompareTask> tasks) override {
    start(stream, CompareKernel{reinterpret_cast<CrcTables*>(tables_.get())}, tasks);
  }
  void run(Stream stream, std::span<ListTask> tasks) override {
    start(stream, ListKernel(), tasks);
  }
  void run(Stream stream, std::span<ApplyTask> tasks) override {
    start(stream, ApplyKernel(), tasks);
  }
  void run(Stream stream, std::span<CopyTask> tasks) override {
    start(stream, CopyKernel(), tasks);
  }
  void run(Stream stream, std::span<PutTask> tasks) override { start(stream, PutKernel(), tasks); }
  void run(Stream stream, std::span<QuantizeTask> tasks) override {
    start(stream, QuantizeKernel(), tasks);
  }
  void run(Stream stream, std::span<ScatterTask> tasks, bool swap) override {
    start(stream, ScatterKernel{swap}, tasks);
  }

 private:
  template <typename Result, typename... Parameters, typename... Arguments>
  Result on_gpu(Result (*call)(Parameters...), Arguments... arguments) const {
    const runtime::Scope scope(index_);
    return call(arguments...);
  }

  template <typename Kernel, typename Task>
  void start(Stream stream, const Kernel& kernel, std::span<Task> tasks) const {
    const runtime::Scope scope(index_);
    launch(stream, kernel, tasks);
  }

  const int index_;
  std::string name_;
  Stream own_stream_ = nullptr;
  Memory tables_;
};

Backend* open(int index) { return new CudaBackend(index); }

}  // namespace
}  // namespace weightpulse::gpu

extern "C" [[gnu::visibility("default")]] const weightpulse::gpu::Plugin weightpulse_plugin_3 = {
    weightpulse::gpu::runtime::count, weightpulse::gpu::open};
