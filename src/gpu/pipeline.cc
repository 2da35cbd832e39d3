#include "gpu/pipeline.h"

#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {

GpuPipeline::GpuPipeline(GpuContext& context, const GpuAccess& access, uint64_t room)
    : first_(context, access),
      second_(context, access),
      window_size_(std::min<uint64_t>(room, kWindowBytes)) {
  if (room != 0) windows_ = first_.allocate(window_size_ * (room > window_size_ ? 2 : 1)).get();
  loads_.push_back({windows_});
}

void GpuPipeline::begin(size_t room) {
  if (loads_.back().used + room > window_size_)
    loads_.push_back({windows_ + loads_.size() % 2 * window_size_});
}

uint8_t* GpuPipeline::scratch(size_t size) {
  Load& load = loads_.back();
  const size_t start = GpuQueue::room_for<uint8_t>(load.used);
  load.used = start + size;
  return load.window + start;
}

uint8_t* GpuPipeline::stretch(std::vector<Stretch>& stretches, uint8_t* pinned, size_t size) {
  Load& load = loads_.back();
  if (!stretches.empty()) {
    Stretch& last = stretches.back();
    const size_t gap =
        reinterpret_cast<uintptr_t>(pinned) - reinterpret_cast<uintptr_t>(last.pinned + last.size);
    if (gap < kPadding && last.in_window + last.size == load.window + load.used) {
      last.size += gap + size;
      load.used += gap + size;
      return last.in_window + last.size - size;
    }
  }
  stretches.push_back({pinned, scratch(size), size});
  return stretches.back().in_window;
}

void GpuPipeline::add(const gpu::QuantizeTask& task, std::string_view name) {
  quantizations_.push_back(task);
  names_.push_back(name);
  ++loads_.back().quantizations;
}

void GpuPipeline::add(const gpu::CopyTask& task) {
  copies_.push_back(task);
  ++loads_.back().copies;
}

void GpuPipeline::add(const gpu::CompareTask& task) {
  comparisons_.push_back(task);
  ++loads_.back().comparisons;
}

void GpuPipeline::start() {
  first_.make_room(GpuQueue::room_for<gpu::QuantizeTask>(quantizations_.size()) +
                   GpuQueue::room_for<gpu::CopyTask>(copies_.size()) +
                   GpuQueue::room_for<gpu::CompareTask>(comparisons_.size()));
  const Mirrored<gpu::QuantizeTask> quantized = first_.place_copy(quantizations_);
  std::span<gpu::QuantizeTask> quantizations = quantized.on_gpu;
  std::span<gpu::CopyTask> copies = first_.place_copy(copies_).on_gpu;
  const Mirrored<gpu::CompareTask> results = first_.place_copy(comparisons_);
  std::span<gpu::CompareTask> comparisons = results.on_gpu;
  first_.send_all();
  if (loads_.size() > 1) second_.follow(first_);
  for (size_t n = 0; n < loads_.size(); ++n) {
    const Load& load = loads_[n];
    GpuQueue& turn = n % 2 == 0 ? first_ : second_;
    for (const Stretch& each : load.inward) turn.copy(each.in_window, each.pinned, each.size);
    const auto run_next = [&](auto& tasks, size_t count) {
      turn.run(std::exchange(tasks, tasks.subspan(count)).first(count));
    };
    run_next(quantizations, load.quantizations);
    run_next(copies, load.copies);
    run_next(comparisons, load.comparisons);
    for (const Stretch& each : load.outward) turn.copy(each.pinned, each.in_window, each.size);
  }
  if (loads_.size() > 1) first_.follow(second_);
  first_.receive(results);
  first_.receive(quantized);
  results_ = results.on_host;
  quantized_ = quantized.on_host;
}

std::span<const gpu::CompareTask> GpuPipeline::wait() {
  first_.wait_with({&second_});
  for (size_t i = 0; i < quantized_.size(); ++i) {
    if (quantized_[i].is_unfit) throw_unfit(names_[i]);
  }
  return results_;
}

void throw_unfit(std::string_view name) {
  throw InvalidArgument(
      concat("tensor ", quote(name), " has a NaN, an infinity or a range that no scale can cover"));
}

}  // namespace weightpulse
