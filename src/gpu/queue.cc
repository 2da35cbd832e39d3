#include "gpu/queue.h"

#include <weightpulse/error.h>

#include <bit>

namespace weightpulse {

void GpuAccess::add(Gpu& gpu) {
  if (entries_.contains(&gpu)) return;
  // Callers add several GPUs in any order, so waiting for this lock could deadlock.
  std::shared_lock awake(gpu.in_use_, std::try_to_lock);
  if (!awake || gpu.is_suspended_) throw Conflict("the model's memory has been given back");
  const bool has_stream = gpu.kind_ == Gpu::Kind::kCallers;
  entries_[&gpu] = {std::move(awake),
                    has_stream ? gpu.context().backend().record(gpu.stream_) : nullptr};
}

GpuQueue::GpuQueue(GpuContext& context, const GpuAccess& access)
    : context_(context), channel_(context.take_channel()) {
  follow(access);
}

GpuQueue::~GpuQueue() {
  try {
    wait();
    context_.give_back(std::move(channel_));
    // NOLINTNEXTLINE(bugprone-empty-catch): work is only left queued by an earlier failure.
  } catch (const std::exception&) {
  }
}

void GpuQueue::follow(const GpuAccess& access) {
  for (const auto& [gpu, entry] : access.entries_) {
    if (entry.start && &gpu->context() == &context_)
      context_.backend().follow(channel_.stream, entry.start);
  }
}

void GpuQueue::follow(const GpuQueue& other) {
  context_.backend().follow(channel_.stream, context_.backend().record(other.channel_.stream));
}

void GpuQueue::wait() {
  if (is_busy_) context_.backend().wait(channel_.stream);
  is_busy_ = false;
  in_use_.clear();
}

void GpuQueue::wait_with(const std::vector<GpuQueue*>& others) {
  for (const GpuQueue* other : others) {
    if (other->is_busy_) follow(*other);
    is_busy_ |= other->is_busy_;
  }
  wait();
  for (GpuQueue* other : others) other->is_busy_ = false;
}

gpu::Memory GpuQueue::allocate(size_t size) {
  in_use_.push_back(context_.allocate(channel_.stream, size));
  is_busy_ = true;
  return in_use_.back();
}

void GpuQueue::copy(void* to, const void* from, size_t size) {
  if (size == 0) return;
  is_busy_ = true;
  context_.backend().copy(channel_.stream, to, from, size);
}

void GpuQueue::begin(size_t room) {
  wait();
  make_room(room);
}

void GpuQueue::make_room(size_t room) {
  used_ = 0;
  if (room <= channel_.size) return;
  const size_t size = std::bit_ceil(std::max(room, kBufferBytes));
  channel_ = {channel_.stream};
  channel_ = {channel_.stream, size, context_.borrow_pinned(size),
              context_.allocate(channel_.stream, size)};
}

size_t GpuQueue::claim(size_t room) {
  if (room > channel_.size - used_)
    throw std::logic_error("a GPU's queue was given too little room");
  return std::exchange(used_, used_ + room);
}

ByteView GpuQueue::read(const gpu::Region& from) {
  begin(room_for<uint8_t>(from.extent) + room_for<gpu::CopyTask>(1));
  const Mirrored<uint8_t> bytes = place<uint8_t>(from.extent);
  if (!from.is_dense) {
    const Mirrored<gpu::CopyTask> task = place<gpu::CopyTask>(1);
    task.on_host[0] = {from, flat_region(bytes.on_gpu.data(), from.extent)};
    send(task);
    run(task.on_gpu);
  }
  copy(bytes.on_host.data(), from.is_dense ? from.data : bytes.on_gpu.data(), from.extent);
  wait();
  return bytes.on_host;
}

void GpuQueue::write(const gpu::Region& to, ByteView bytes) {
  begin(room_for<uint8_t>(bytes.size()) + room_for<gpu::CopyTask>(1));
  const Mirrored<uint8_t> placed = place_copy(bytes);
  if (to.is_dense) {
    copy(to.data, placed.on_host.data(), bytes.size());
    return;
  }
  const Mirrored<gpu::CopyTask> task = place<gpu::CopyTask>(1);
  task.on_host[0] = {flat_region(placed.on_gpu.data(), bytes.size()), to};
  send_all();
  run(task.on_gpu);
}

}  // namespace weightpulse
