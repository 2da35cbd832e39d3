#include "gpu/gpu.h"

#include <dlfcn.h>
#include <weightpulse/error.h>

#include "base/text.h"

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
  if (needed != given || given > gpu::kStagingBytes)
    throw InvalidArgument(concat("a copy of ", needed, " bytes was given ", given,
                                 ", and may have at most ", gpu::kStagingBytes));
}

}  // namespace

struct Gpu::Shared {
  explicit Shared(gpu::Backend& opened) : backend(opened) {}

  gpu::Backend& backend;
  std::shared_ptr<Gpu> own = std::make_shared<Gpu>(*this, backend.own_stream());
  std::shared_ptr<Gpu> pinned = std::make_shared<Gpu>(*this, backend.own_stream(), true);
};

int Gpu::count() { return plugin().count(); }

void Gpu::make_room_with(void (*make_room)()) { room_maker = make_room; }

std::shared_ptr<Gpu> Gpu::open(int index, gpu::Stream stream) {
  // Never freed, since a thread may still be uploading while the process exits.
  static auto& opened = *new std::map<int, Shared>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!opened.contains(index)) {
    if (const int found = count(); index < 0 || index >= found)
      throw NotFound(concat("there is no GPU ", index, "; CUDA finds ", found));
    opened.try_emplace(index, *plugin().open(index, [] { room_maker.load()(); }));
  }
  return std::make_shared<Gpu>(opened.at(index), stream);
}

gpu::Backend& Gpu::backend() const { return shared_.backend; }
Gpu& Gpu::keeper(bool is_pinned) const { return is_pinned ? *shared_.pinned : *shared_.own; }
std::string Gpu::name() const { return backend().name(); }

std::shared_ptr<uint8_t> Gpu::allocate(size_t size) const {
  return backend().allocate(std::max<size_t>(size, 1), is_pinned_);
}

std::shared_lock<std::shared_mutex> Gpu::lock_awake() const {
  std::shared_lock lock(in_use_);
  if (is_suspended_) throw Conflict("the model's memory has been given back");
  return lock;
}

void Gpu::suspend(bool is_suspended) {
  const std::scoped_lock lock(in_use_);
  is_suspended_ = is_suspended;
}

void Gpu::read(const StridedRows& from, MutableByteView out) {
  check_size(from.rows * from.columns * from.width, out.size());
  if (!out.empty()) run(&gpu::Backend::read, region_of(from), out.data());
}

void Gpu::write(const StridedRows& to, ByteView bytes) {
  check_size(to.rows * to.columns * to.width, bytes.size());
  if (!bytes.empty()) run(&gpu::Backend::write, region_of(to), bytes.data());
}

void Gpu::scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
                  ByteView values) {
  check_size(positions.size() * (sizeof(int64_t) + width), positions.size_bytes() + values.size());
  run(&gpu::Backend::put, data, width, positions, values);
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
          .element = rows.width,
          .row = bytes(rows.columns),
          .skip = 0,
          .size = bytes(rows.rows * rows.columns),
          .pitch = bytes(pitch),
          .extent = bytes((rows.rows - 1) * pitch + rows.columns),
          .is_dense = rows.is_dense()};
}

}  // namespace weightpulse
