#include "patch/gpu_scratch.h"

#include "base/interrupt.h"
#include "patch/gpu_tasks.h"
#include "patch/replay.h"

namespace weightpulse {

void GpuScratch::begin(GpuQueue& queue) {
  queue_ = &queue;
  copies_.clear();
  used_ = 0;
}

uint8_t* GpuScratch::add(const Cell& cell, const std::vector<HeldSlice>& slices) {
  gpu::Memory& memory = memory_[&queue_->context()];
  if (!memory) memory = queue_->allocate(room_);
  copies_.push_back({cell, &slices, memory.get() + std::exchange(used_, used_ + room_for(cell))});
  return copies_.back().bytes;
}

void GpuScratch::replay() {
  if (copies_.empty()) return;
  std::vector<gpu::CopyTask> gathers;
  for (const Copy& copy : copies_) {
    for (const HeldSlice& held : *copy.slices) {
      const gpu::Region live = held.slice.region();
      const uint8_t* place = copy.bytes + held.slice.offset_in(copy.cell);
      gathers.push_back({without_gaps(live), without_gaps(laid_out_at(place, live))});
    }
  }
  queue_->start(gathers);
  for (const Patch& each : chain_->patches()) {
    check_interrupt();
    const Container& patch = each.container();
    for (Copy& copy : copies_) {
      const std::span<const Segment> segments = patch.index().segments_in(copy.cell);
      copy.patches += segments.empty() ? 0 : 1;
      for (const Segment& segment : segments) {
        decode(patch, segment, copy);
        if (keys_.size() * sizeof(uint32_t) + values_.size() > GpuQueue::kBufferBytes / 2)
          send(patch);
      }
    }
    send(patch);
  }
  check_sent();
}

uint32_t GpuScratch::changes_of_one_patch(const uint8_t* bytes) const {
  const Copy& copy = *std::ranges::lower_bound(copies_, bytes, {}, &Copy::bytes);
  return copy.patches == 1 ? copy.listed : 0;
}

void GpuScratch::decode(const Container& patch, const Segment& segment, Copy& copy) {
  const Cell& range = segment.range;
  const DType dtype = patch.index().with_schema().schema[range.tensor].dtype;
  const ByteView stored = patch.read(segment, stored_);
  // Aligns the start of the values for the widest lane.
  values_.room(sizeof(uint32_t));
  values_.extend(-values_.size() % sizeof(uint32_t));
  Decoded& decoded = decoded_.emplace_back(
      Decoded{.task = {.bytes = copy.bytes + (range.offset - copy.cell.offset),
                       .size = static_cast<uint32_t>(range.size),
                       .listing = listing_of(segment.coding),
                       .width = static_cast<uint8_t>(lane_width(dtype, segment.coding))},
              .tensor = range.tensor,
              .is_dense = segment.coding == Coding::kDense,
              .first_key = keys_.size(),
              .first_value = values_.size()});
  try {
    if (decoded.is_dense) {
      coder_.decode_dense(stored, dtype, {values_.room(range.size), range.size});
      values_.extend(range.size);
      return;
    }
    const Listed listed = coder_.list(segment.coding, stored, range.size, dtype);
    add_held_changes(listed, segment, copy, decoded.task.width);
    decoded.task.rule = listed.rule;
    decoded.task.count = keys_.size() - decoded.first_key;
    copy.listed += decoded.task.count;
  } catch (const CorruptData& error) {
    patch.corrupt(range.tensor, error.what());
  }
}

/// If a rank holds only slices of the cell, its GPU is sent only the changes to those slices.
void GpuScratch::add_held_changes(const Listed& listed, const Segment& segment, const Copy& copy,
                                  unsigned width) {
  uint64_t held_bytes = 0;
  for (const HeldSlice& held : *copy.slices) held_bytes += held.slice.bytes();
  if (segment.coding == Coding::kSteps || held_bytes >= copy.cell.size) {
    keys_.append(listed.keys);
    values_.append(listed.values);
    return;
  }
  for (size_t i = 0; i < listed.keys.size(); ++i) {
    const uint64_t at = segment.range.offset + uint64_t{listed.keys[i]} * width;
    const auto has_it = [&](const HeldSlice& held) { return held.slice.holds(at); };
    if (std::ranges::none_of(*copy.slices, has_it)) continue;
    keys_.append(listed.keys.subspan(i, 1));
    values_.append(listed.values.subspan(i * width, width));
  }
}

/// The segments of one patch never overlap, so they can all be applied at once.
void GpuScratch::send(const Container& patch) {
  if (decoded_.empty()) return;
  check_sent();
  GpuQueue& queue = *queue_;
  const size_t dense = std::ranges::count_if(decoded_, &Decoded::is_dense);
  queue.begin(GpuQueue::room_for<gpu::ApplyTask>(decoded_.size() - dense) +
              GpuQueue::room_for<gpu::CopyTask>(dense) +
              GpuQueue::room_for<uint32_t>(keys_.size()) +
              GpuQueue::room_for<uint8_t>(values_.size()));
  const auto sparse_tasks = queue.place<gpu::ApplyTask>(decoded_.size() - dense);
  const auto dense_tasks = queue.place<gpu::CopyTask>(dense);
  const uint32_t* keys = queue.place_copy(keys_).on_gpu.data();
  const uint8_t* values = queue.place_copy(values_).on_gpu.data();
  gpu::CopyTask* next_dense = dense_tasks.on_host.data();
  sent_tensors_.clear();
  for (Decoded& decoded : decoded_) {
    gpu::ApplyTask& task = decoded.task;
    task.keys = keys + decoded.first_key;
    task.values = values + decoded.first_value;
    if (decoded.is_dense) {
      *next_dense++ = {flat_region(task.values, task.size), flat_region(task.bytes, task.size)};
    } else {
      sparse_tasks.on_host[sent_tensors_.size()] = task;
      sent_tensors_.push_back(decoded.tensor);
    }
  }
  queue.send_all();
  queue.run(sparse_tasks.on_gpu);
  queue.run(dense_tasks.on_gpu);
  queue.receive(sparse_tasks);
  sent_ = sparse_tasks.on_host;
  sent_patch_ = &patch;
  decoded_.clear();
  keys_.clear();
  values_.clear();
}

void GpuScratch::check_sent() {
  queue_->wait();
  const std::span<const gpu::ApplyTask> tasks = std::exchange(sent_, {});
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (tasks[i].has_stray)
      sent_patch_->corrupt(sent_tensors_[i], "a change lies beyond the elements of its class");
  }
}

}  // namespace weightpulse
