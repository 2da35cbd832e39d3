#include "patch/gpu_replay.h"

#include "patch/gpu_encode.h"
#include "patch/replay.h"

namespace weightpulse {
namespace {

bool is_on_gpu(const HeldPanel& held) { return Gpu::of(held.panel.device) != nullptr; }

/// Turns cells into tasks, one for each stretch of a panel that a segment does or does not cover.
/// It belongs to one thread.
class ReplayPlanner {
 public:
  struct Planned {
    size_t panel;
    gpu::Item item;
  };

  explicit ReplayPlanner(const Chain* chain) : chain_(chain) {}

  /// Empty if the cell is for the host.
  std::vector<Planned> plan(const Cell& cell, size_t number, const std::vector<HeldPanel>& panels) {
    if (!std::ranges::all_of(panels, is_on_gpu) || !read_lists(cell, number)) return {};
    std::vector<Planned> planned;
    for (size_t p = 0; p < panels.size(); ++p) {
      const Panel& panel = panels[p].panel;
      uint64_t done = 0;
      const auto add = [&](gpu::Item item, uint64_t end) {
        if (end == done) return;
        item.task.held = region_of(panel.memory, panel.pitch);
        item.task.held.skip = done;
        item.task.held.size = end - std::exchange(done, end);
        item.task.number = number;
        item.task.is_written = panels[p].is_written;
        planned.push_back({p, std::move(item)});
      };
      for (const auto& [range, item] : lists_) {
        add({}, panel.bytes_before(range.offset));
        const uint64_t end = panel.bytes_before(range.offset + range.size);
        const bool is_whole = end - done == range.size;
        if (!is_whole && end != done && item.task.listing == gpu::Listing::kSteps) return {};
        if (end != done) add(is_whole ? item : part_within(item, range, panel), end);
      }
      add({}, panel.bytes());
    }
    return planned;
  }

  /// The patch that touches a cell, if only one does.
  const Container* patch_of(const Cell& cell, size_t& count) const {
    const Container* found = nullptr;
    for (const Patch& patch : chain_->patches()) {
      if (patch.container().index().segments_in(cell).empty()) continue;
      found = &patch.container();
      ++count;
    }
    return found;
  }

 private:
  bool read_lists(const Cell& cell, size_t number) {
    lists_.clear();
    size_t patches = 0;
    const Container* patch = chain_ != nullptr ? patch_of(cell, patches) : nullptr;
    if (patches != 1) return patches == 0;
    const DType dtype = chain_->last().schema[cell.tensor].dtype;
    for (const Segment& segment : patch->index().segments_in(cell)) {
      if (segment.coding == Coding::kDense) return false;
      const ByteView stored = patch->read(segment, stored_);
      gpu::Item item = {task_for({}, dtype, segment.coding, number)};
      try {
        coder_.list(segment.coding, stored, segment.range.size, dtype, item);
      } catch (const CorruptData& error) {
        patch->corrupt(segment.range.tensor, error.what());
      }
      if (item.keys.size() > gpu::most_listed(segment.range.size / item.task.width)) return false;
      lists_.emplace_back(segment.range, std::move(item));
    }
    return true;
  }

  /// The changes to `range` that `panel` holds, counted from the first of its bytes in that range.
  static gpu::Item part_within(const gpu::Item& all, const Cell& range, const Panel& panel) {
    gpu::Item part = {all.task};
    const unsigned width = all.task.width;
    const uint64_t start = panel.bytes_before(range.offset);
    for (size_t i = 0; i < all.keys.size(); ++i) {
      const uint64_t at = range.offset + uint64_t{all.keys[i]} * width;
      const uint64_t before = panel.bytes_before(at);
      if (panel.bytes_before(at + 1) == before) continue;
      part.keys.push_back((before - start) / width);
      std::copy_n(&all.values[i * width], width, std::back_inserter(part.values));
    }
    return part;
  }

  const Chain* chain_;
  SegmentCoder coder_;
  Buffer<uint8_t> stored_;
  std::vector<std::pair<Cell, gpu::Item>> lists_;
};

}  // namespace

GpuReplay replay_on_gpus(const Chain* chain, const std::vector<Cell>& cells,
                         const std::function<std::vector<HeldPanel>(size_t number)>& panels_of,
                         const Execution& execution) {
  GpuReplay replay;
  // An engine's caches fill its GPU, so no more than this may wait there.
  std::atomic<int64_t> room = gpu::kStagingBytes;
  bool has_gpu = false;
  for (size_t i = 0; i < cells.size(); ++i) {
    for (const HeldPanel& held : panels_of(i)) {
      has_gpu |= is_on_gpu(held);
      room += static_cast<int64_t>(held.panel.bytes() / 16);
    }
  }
  if (!has_gpu) return replay;

  replay.cells.resize(cells.size());
  std::mutex mutex;
  for_each_batch(cells, execution, [&](size_t first, size_t end) {
    ReplayPlanner planner(chain);
    GpuWork work;
    for (size_t i = first; i < end; ++i) {
      const std::vector<HeldPanel> panels = panels_of(i);
      std::vector<ReplayPlanner::Planned> planned = planner.plan(cells[i], i, panels);
      int64_t bytes = 0;
      for (const auto& [p, item] : planned)
        bytes += static_cast<int64_t>(item.keys.size() * sizeof(uint32_t) + item.values.size());
      const int64_t left = room -= bytes;
      if (planned.empty() || (bytes != 0 && left < 0)) continue;
      replay.cells[i].remainders.resize(panels.size());
      for (auto& [p, item] : planned) {
        item.task.part = p;
        work.add(*Gpu::of(panels[p].panel.device), std::move(item));
      }
    }
    GpuEdits own;
    for (const gpu::Item& item : work.locate(&own)) {
      const gpu::Task& task = item.task;
      if (const Cell& cell = cells[task.number]; task.outcome != gpu::Outcome::kDone) {
        size_t patches = 0;
        planner.patch_of(cell, patches)
            ->corrupt(cell.tensor, "a change lies beyond the elements of its class");
      }
      GpuReplay::Done& done = replay.cells[task.number];
      done.remainders[task.part].before ^= task.before;
      done.remainders[task.part].after ^= task.after;
      done.count += task.is_written ? task.count : 0;
    }
    const std::scoped_lock lock(mutex);
    replay.edits.append(std::move(own));
  });
  return replay;
}

}  // namespace weightpulse
