#include "gpu/work.h"

#include "base/buffer.h"

namespace weightpulse {

void GpuEdits::add(Gpu& gpu, gpu::Kept kept) {
  if (kept.count != 0) kept_[gpu.shared_from_this()].push_back(std::move(kept));
}

void GpuEdits::append(GpuEdits more) {
  for (auto& [gpu, all] : more.kept_) std::ranges::move(all, std::back_inserter(kept_[gpu]));
}

void GpuEdits::scatter(bool swap) const {
  for (const auto& [gpu, all] : kept_) gpu->run(&gpu::Backend::scatter, all, swap);
}

void GpuEdits::list(size_t number, const Visit& visit) const {
  Buffer<uint32_t> positions;
  Buffer<uint8_t> values;
  for (const auto& [gpu, all] : kept_) {
    const auto read = [&, &from = *gpu](const void* data, auto out) {
      const MutableByteView bytes(reinterpret_cast<uint8_t*>(out.data()), out.size_bytes());
      from.read(flat_rows(static_cast<const uint8_t*>(data), bytes.size()), bytes);
    };
    for (const gpu::Kept& kept : all) {
      for (const gpu::Task& task :
           std::ranges::equal_range(kept.tasks, number, {}, &gpu::Task::number)) {
        read(kept.positions + task.first_change, positions.reset(task.count));
        read(kept.values + task.first_value, values.reset(size_t{task.count} * task.width));
        visit(task, positions, values);
      }
    }
  }
}

void GpuWork::add(Gpu& runner, gpu::Item item, Gpu* holder) {
  if (holder == nullptr) holder = &runner;
  item.task.is_pinned = holder->is_pinned();
  items_[{&runner, holder}].push_back(std::move(item));
}

void GpuWork::fill() {
  for (auto& [gpus, items] : std::exchange(items_, {})) {
    for (std::span rest = items; !rest.empty();)
      rest = rest.subspan(gpus.first->run(&gpu::Backend::fill, rest));
  }
}

std::vector<gpu::Item> GpuWork::run(Pass pass, GpuEdits* edits) {
  std::vector<gpu::Item> done;
  for (auto& [gpus, items] : std::exchange(items_, {})) {
    const auto [runner, holder] = gpus;
    if (holder != runner) holder->run(&gpu::Backend::wait);
    for (std::span rest = items; !rest.empty();) {
      gpu::Kept kept;
      rest = rest.subspan(runner->run(pass, rest, edits != nullptr ? &kept : nullptr));
      if (edits != nullptr) edits->add(*holder, std::move(kept));
    }
    std::ranges::move(items, std::back_inserter(done));
  }
  return done;
}

}  // namespace weightpulse
