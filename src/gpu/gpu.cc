#include "gpu/gpu.h"

#include <dlfcn.h>
#include <weightpulse/error.h>

#include "base/text.h"
#include "gpu/queue.h"

namespace weightpulse {
namespace {

const gpu::Plugin& load_plugin() {
  const std::string path = environment("WEIGHTPULSE_CUDA").value_or("libweightpulse_cuda.so");
  void* library = ::dlopen(path.c_str(), RTLD_NOW);
  const void* found = library != nullptr ? ::dlsym(library, gpu::kPluginSymbol) : nullptr;
  if (found == nullptr) {
    throw NotFound(concat("there is no CUDA plug-in (", printable(::dlerror()),
                          "); build weightpulse where nvcc is on the PATH"));
  }
  return *static_cast<const gpu::Plugin*>(found);
}

const gpu::Plugin& plugin() {
  static const gpu::Plugin& loaded = load_plugin();
  return loaded;
}

std::atomic<void (*)()> room_maker = +[] {};

void check_size(uint64_t needed, uint64_t given) {
  constexpr uint64_t kMostBytes = 16 << 20;
  if (needed != given || given > kMostBytes)
    throw InvalidArgument(concat("a copy of ", needed, " bytes was given ", given,
                                 ", and may have at most ", kMostBytes));
}

template <typename Allocate>
auto making_room(const Allocate& allocate) {
  try {
    return allocate();
  } catch (const OutOfMemory&) {
    room_maker.load()();
    return allocate();
  }
}

}  // namespace

void GpuContext::make_room_with(void (*make_room)()) { room_maker = make_room; }

gpu::Memory GpuContext::allocate(gpu::Stream stream, size_t size) const {
  return making_room([&] { return backend_.allocate(stream, std::max<size_t>(size, 1)); });
}

gpu::Memory GpuContext::allocate_pinned(size_t size) const {
  return backend_.allocate_pinned(std::max<size_t>(size, 1));
}

gpu::Memory GpuContext::borrow_pinned(size_t size) {
  constexpr size_t kMostSpareBytes = 1 << 30;
  std::unique_lock lock(mutex_);
  auto spare = spare_pinned_.extract(size);
  if (spare) spare_bytes_ -= size;
  lock.unlock();
  const gpu::Memory memory = spare ? std::move(spare.mapped()) : allocate_pinned(size);
  return {memory.get(), [this, size, memory](uint8_t* /*data*/) {
            const std::scoped_lock returning(mutex_);
            if (spare_bytes_ + size > kMostSpareBytes) return;
            spare_pinned_.emplace(size, memory);
            spare_bytes_ += size;
          }};
}

GpuContext::Channel GpuContext::take_channel() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return {backend_.make_stream()};
  // Takes the channel with the largest buffers, so that as few channels as possible grow.
  std::swap(*std::ranges::max_element(idle_, {}, &Channel::size), idle_.back());
  Channel channel = std::move(idle_.back());
  idle_.pop_back();
  return channel;
}

void GpuContext::give_back(Channel channel) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(channel));
}

struct Gpu::Shared {
  explicit Shared(gpu::Backend& backend) : context(backend) {}

  GpuContext context;
  std::shared_ptr<Gpu> own = std::make_shared<Gpu>(*this, Kind::kOwn);
  std::shared_ptr<Gpu> pinned = std::make_shared<Gpu>(*this, Kind::kPinned);
};

int Gpu::count() { return plugin().count(); }

std::shared_ptr<Gpu> Gpu::open(int index, gpu::Stream stream) {
  // Never freed, since a thread may still be uploading while the process exits.
  static auto& opened = *new std::map<int, Shared>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!opened.contains(index)) {
    if (const int found = count(); index < 0 || index >= found)
      throw NotFound(concat("there is no GPU ", index, "; CUDA finds ", found));
    opened.try_emplace(index, *making_room([&] { return plugin().open(index); }));
  }
  return std::make_shared<Gpu>(opened.at(index), Kind::kCallers, stream);
}

GpuContext& Gpu::context() const { return shared_.context; }
Gpu& Gpu::keeper(bool is_pinned) const { return is_pinned ? *shared_.pinned : *shared_.own; }

gpu::Memory Gpu::allocate(size_t size) const {
  if (is_pinned()) return context().allocate_pinned(size);
  GpuQueue queue(context());
  gpu::Memory memory = queue.allocate(size);
  queue.wait();
  return memory;
}

void Gpu::suspend(bool is_suspended) {
  // GpuAccess fails while `in_use_` is locked exclusively, so only a real change may do that.
  if (const std::shared_lock reading(in_use_); is_suspended_ == is_suspended) return;
  const std::scoped_lock lock(in_use_);
  is_suspended_ = is_suspended;
}

void Gpu::read(const StridedRows& from, MutableByteView out) {
  check_size(from.rows * from.columns * from.width, out.size());
  if (out.empty()) return;
  const GpuAccess access(*this);
  std::ranges::copy(GpuQueue(context(), access).read(region_of(from)), out.begin());
}

void Gpu::write(const StridedRows& to, ByteView bytes) {
  check_size(to.rows * to.columns * to.width, bytes.size());
  if (bytes.empty()) return;
  const GpuAccess access(*this);
  GpuQueue queue(context(), access);
  queue.write(region_of(to), bytes);
  queue.wait();
}

void Gpu::scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
                  ByteView values) {
  check_size(positions.size() * (sizeof(int64_t) + width), positions.size_bytes() + values.size());
  const GpuAccess access(*this);
  GpuQueue queue(context(), access);
  queue.begin(GpuQueue::room_for<gpu::PutTask>(1) + GpuQueue::room_for<int64_t>(positions.size()) +
              GpuQueue::room_for<uint8_t>(values.size()));
  const Mirrored<gpu::PutTask> task = queue.place<gpu::PutTask>(1);
  task.on_host[0] = {data, width, static_cast<uint32_t>(positions.size()),
                     queue.place_copy(positions).on_gpu.data(),
                     queue.place_copy(values).on_gpu.data()};
  queue.send_all();
  queue.run(task.on_gpu);
  queue.wait();
}

StridedRows flat_rows(const uint8_t* data, size_t size) {
  return {const_cast<uint8_t*>(data), 1, 1, size, size, 1};
}

gpu::Region region_of(const StridedRows& rows, uint64_t pitch) {
  const auto bytes = [&](uint64_t elements) {
    return static_cast<uint32_t>(elements * rows.width);
  };
  if (pitch == 0 || rows.rows == 1) pitch = rows.columns;
  return {.data = rows.data,
          .row_stride = rows.row_stride * rows.width,
          .column_stride = rows.column_stride * rows.width,
          .row = bytes(rows.columns),
          .pitch = bytes(pitch),
          .extent = bytes((rows.rows - 1) * pitch + rows.columns),
          .element = static_cast<uint16_t>(rows.width),
          .is_dense = rows.is_dense() && pitch == rows.columns};
}

gpu::Region flat_region(const uint8_t* data, size_t size) {
  return region_of(flat_rows(data, size));
}

}  // namespace weightpulse
