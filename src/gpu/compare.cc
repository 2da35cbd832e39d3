#include "gpu/compare.h"

#include <deque>

#include "gpu/pipeline.h"

namespace weightpulse {
namespace {

/// Queues copies that write the `size` bytes of a cell to `to`, cast and in the tensor's order.
void gather(GpuPipeline& pipeline, const GpuCell& cell, uint8_t* to, uint32_t size) {
  const uint32_t wider = cell.narrowing != gpu::Narrowing::kNone ? 2 : 1;
  for (gpu::QuantizeTask task : cell.quantized) {
    task.out = to;
    task.size = size;
    pipeline.add(task, cell.name);
  }
  if (!cell.is_gathered())
    pipeline.add({flat_region(cell.data, wider * size), flat_region(to, size), cell.narrowing});
  for (const auto& [rows, offset] : cell.pieces) {
    gpu::Region cast = rows;
    for (uint32_t* length : {&cast.row, &cast.pitch, &cast.extent}) *length /= wider;
    cast.element /= wider;
    pipeline.add(
        {without_gaps(rows), without_gaps(laid_out_at(to + offset / wider, cast)), cell.narrowing});
  }
}

size_t window_room(const GpuComparison::Item& item) {
  const size_t sides = (item.holder->is_pinned() ? 1 : 0) + (item.fresh.is_gathered() ? 1 : 0);
  return sides * GpuPipeline::room_for(item.task.held.extent);
}

void give_lists_memory(GpuPipeline& pipeline, std::span<GpuComparison::Item> items) {
  const auto room_of = [](const GpuComparison::Item& item) {
    return GpuQueue::room_for<uint8_t>(item.task.list.bytes());
  };
  size_t size = 0;
  for (const GpuComparison::Item& item : items) size += room_of(item);
  if (size == 0) return;
  const gpu::Memory memory = pipeline.allocate(size);
  uint8_t* next = memory.get();
  for (GpuComparison::Item& item : items) {
    item.task.list.data = std::exchange(next, next + room_of(item));
    item.memory = memory;
  }
}

void add_comparison(GpuPipeline& pipeline, const GpuComparison::Item& item) {
  gpu::CompareTask task = item.task;
  const uint32_t size = task.held.extent;
  pipeline.begin(window_room(item));
  if (item.holder->is_pinned()) task.held.data = pipeline.bring(task.held.data, size);
  if (!item.fresh.is_gathered()) {
    task.fresh = item.fresh.data;
    task.narrowing = item.fresh.narrowing;
  } else {
    uint8_t* gathered = pipeline.scratch(size);
    gather(pipeline, item.fresh, gathered, size);
    task.fresh = gathered;
  }
  // A plain hash ignores the old bytes, so any readable memory will do for `held`.
  if (task.only_hashes) task.held.data = const_cast<uint8_t*>(task.fresh);
  pipeline.add(task);
}

}  // namespace

void GpuComparison::add(Item item) {
  access_.add(*item.fresh.gpu);
  access_.add(*item.holder);
  items_[&item.holder->context()].push_back(std::move(item));
}

std::vector<GpuComparison::Item> GpuComparison::run() {
  std::deque<GpuPipeline> running;
  std::vector<Item> done;
  for (auto& [context, items] : std::exchange(items_, {})) {
    uint64_t room = 0;
    for (const Item& item : items) room += window_room(item);
    GpuPipeline& pipeline = running.emplace_back(*context, access_, room);
    give_lists_memory(pipeline, items);
    for (const Item& item : items) add_comparison(pipeline, item);
    pipeline.start();
    std::ranges::move(items, std::back_inserter(done));
  }
  auto item = done.begin();
  for (GpuPipeline& pipeline : running) {
    for (const gpu::CompareTask& result : pipeline.wait()) {
      gpu::CompareTask& task = item++->task;
      task.count = result.count;
      task.changed = result.changed;
      task.before = result.before;
      task.after = result.after;
    }
  }
  return done;
}

void GpuFill::add(GpuCell from, const Gpu& keeper, MutableByteView to) {
  access_.add(*from.gpu);
  items_[&keeper.context()].push_back({std::move(from), to, keeper.is_pinned()});
}

void GpuFill::run() {
  const auto room_of = [](const Item& item) {
    return item.is_pinned ? GpuPipeline::room_for(item.to.size()) : 0;
  };
  std::deque<GpuPipeline> running;
  for (const auto& [context, items] : items_) {
    uint64_t room = 0;
    for (const Item& item : items) room += room_of(item);
    GpuPipeline& pipeline = running.emplace_back(*context, access_, room);
    for (const Item& item : items) {
      pipeline.begin(room_of(item));
      uint8_t* to = item.to.data();
      gather(pipeline, item.from, item.is_pinned ? pipeline.take_to(to, item.to.size()) : to,
             item.to.size());
    }
    pipeline.start();
  }
  for (GpuPipeline& pipeline : running) pipeline.wait();
}

}  // namespace weightpulse
