#include "gpu/compare.h"

#include <deque>

namespace weightpulse {
namespace {

/// Takes pinned memory across the bus. Two queues take turns, each with a window of its own on the
/// GPU, so that one's kernel runs while the other copies and the bus is never idle.
class Windows {
 public:
  /// Regions that lie close together in pinned memory, and cross in one copy.
  struct Stretch {
    uint8_t* pinned;
    size_t size;
    size_t offset;  ///< In its window.
  };
  /// What a window holds at one time, for one launch.
  struct Load {
    size_t first_task;
    size_t tasks = 0;
    std::vector<Stretch> stretches = {};
    uint8_t* window = nullptr;

    size_t size() const {
      return GpuQueue::room_for<uint8_t>(stretches.back().offset + stretches.back().size);
    }
  };

  Windows(GpuContext& context, const GpuAccess& access)
      : first_(context, access), second_(context, access) {}

  GpuQueue& queue() { return first_; }

  /// Moves each of `regions`, which must be dense and pinned, to its place in a window.
  void lay_out(const std::vector<gpu::Region*>& regions) {
    std::vector<size_t> offsets;
    size_t largest = 0;
    for (const gpu::Region* region : regions) {
      if (loads_.empty() || loads_.back().size() + kPadding + region->extent > kWindowBytes)
        loads_.push_back({offsets.size()});
      offsets.push_back(add(loads_.back(), *region));
      largest = std::max(largest, loads_.back().size());
    }
    if (loads_.empty()) return;
    uint8_t* windows = first_.allocate(largest * std::min<size_t>(loads_.size(), 2)).get();
    for (size_t n = 0; n < loads_.size(); ++n) {
      Load& load = loads_[n];
      load.window = windows + n % 2 * largest;
      for (size_t i = load.first_task; i < load.first_task + load.tasks; ++i)
        regions[i]->data = load.window + offsets[i];
    }
  }

  /// `work` queues a load's copies and its launch. All of it follows what `queue()` has now, and
  /// precedes what that gets later.
  template <typename Work>
  void each(const Work& work) {
    if (loads_.size() > 1) second_.follow(first_);
    for (size_t n = 0; n < loads_.size(); ++n) work(n % 2 == 0 ? first_ : second_, loads_[n]);
    if (loads_.size() > 1) first_.follow(second_);
  }

  void wait() { first_.wait_with({&second_}); }

 private:
  static constexpr size_t kWindowBytes = 64 << 20;
  /// A snapshot leaves less than this between its tensors.
  static constexpr size_t kPadding = 64;

  /// Returns the region's offset in the window.
  static size_t add(Load& load, const gpu::Region& region) {
    const auto start_in = [&](const Stretch& stretch) {
      return reinterpret_cast<uintptr_t>(region.data) - reinterpret_cast<uintptr_t>(stretch.pinned);
    };
    std::vector<Stretch>& all = load.stretches;
    if (all.empty() || start_in(all.back()) - all.back().size >= kPadding)
      all.push_back({region.data, 0, all.empty() ? 0 : load.size()});
    all.back().size = start_in(all.back()) + region.extent;
    ++load.tasks;
    return all.back().offset + start_in(all.back());
  }

  GpuQueue first_;
  GpuQueue second_;  ///< It ends first, since it uses memory that the other keeps alive.
  std::vector<Load> loads_;
};

void give_lists_memory(GpuQueue& queue, std::span<GpuComparison::Item> items) {
  const auto room_of = [](const GpuComparison::Item& item) {
    return GpuQueue::room_for<uint8_t>(item.task.list.bytes());
  };
  size_t size = 0;
  for (const GpuComparison::Item& item : items) size += room_of(item);
  if (size == 0) return;
  const gpu::Memory memory = queue.allocate(size);
  uint8_t* next = memory.get();
  for (GpuComparison::Item& item : items) {
    item.task.list.data = std::exchange(next, next + room_of(item));
    item.memory = memory;
  }
}

/// Puts the items with pinned memory first. Returns where their results will arrive.
std::span<const gpu::CompareTask> start_comparing(Windows& windows,
                                                  std::span<GpuComparison::Item> items) {
  GpuQueue& queue = windows.queue();
  const size_t on_gpu =
      std::ranges::stable_partition(items, &Gpu::is_pinned, &GpuComparison::Item::holder).size();
  queue.begin(GpuQueue::room_for<gpu::CompareTask>(items.size()));
  give_lists_memory(queue, items);
  const Mirrored<gpu::CompareTask> tasks = queue.place<gpu::CompareTask>(items.size());
  std::ranges::transform(items, tasks.on_host.begin(), &GpuComparison::Item::task);
  std::vector<gpu::Region*> pinned;
  for (gpu::CompareTask& task : tasks.on_host.first(items.size() - on_gpu))
    pinned.push_back(&task.held);
  windows.lay_out(pinned);
  queue.send(tasks);
  windows.each([&](GpuQueue& turn, const Windows::Load& load) {
    for (const auto& [from, size, offset] : load.stretches)
      turn.copy(load.window + offset, from, size);
    turn.run(tasks.on_gpu.subspan(load.first_task, load.tasks));
  });
  queue.run(tasks.on_gpu.last(on_gpu));
  queue.receive(tasks);
  return tasks.on_host;
}

}  // namespace

void GpuComparison::add(Gpu& runner, Item item) {
  access_.add(runner);
  access_.add(*item.holder);
  items_[&runner.context()].push_back(std::move(item));
}

std::vector<GpuComparison::Item> GpuComparison::run() {
  std::deque<Windows> running;
  std::vector<std::span<const gpu::CompareTask>> results;
  for (auto& [context, items] : items_)
    results.push_back(start_comparing(running.emplace_back(*context, access_), items));
  std::vector<Item> done;
  size_t g = 0;
  for (auto& [context, items] : items_) {
    running[g].wait();
    for (size_t i = 0; i < items.size(); ++i) {
      const gpu::Region held = items[i].task.held;
      items[i].task = results[g][i];
      items[i].task.held = held;
    }
    std::ranges::move(items, std::back_inserter(done));
    ++g;
  }
  items_.clear();
  return done;
}

void GpuFill::add(Gpu& from, const Gpu& to, const gpu::CopyTask& task) {
  access_.add(from);
  tasks_[{&from.context(), to.is_pinned()}].push_back(task);
}

void GpuFill::run() {
  std::deque<Windows> running;
  for (const auto& [kind, given] : tasks_) {
    const auto [context, is_pinned] = kind;
    Windows& windows = running.emplace_back(*context, access_);
    GpuQueue& queue = windows.queue();
    queue.begin(GpuQueue::room_for<gpu::CopyTask>(given.size()));
    const Mirrored<gpu::CopyTask> tasks = queue.place_copy(given);
    std::vector<gpu::Region*> pinned;
    for (gpu::CopyTask& task : tasks.on_host.first(is_pinned ? given.size() : 0))
      pinned.push_back(&task.to);
    windows.lay_out(pinned);
    queue.send(tasks);
    windows.each([&](GpuQueue& turn, const Windows::Load& load) {
      turn.run(tasks.on_gpu.subspan(load.first_task, load.tasks));
      for (const auto& [to, size, offset] : load.stretches)
        turn.copy(to, load.window + offset, size);
    });
    queue.run(tasks.on_gpu.subspan(pinned.size()));
  }
  for (Windows& windows : running) windows.wait();
}

}  // namespace weightpulse
