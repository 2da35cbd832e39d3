#include "patch/gpu_replay.h"

#include "kernels/crc.h"
#include "patch/gpu_scratch.h"
#include "patch/gpu_tasks.h"
#include "patch/replay.h"

namespace weightpulse {
namespace {

/// The scratch memory on a GPU that all threads together may use for replaying.
constexpr size_t kScratchBytes = 128 << 20;

/// The context of the GPU that holds all of the slices, or null if no single GPU does.
GpuContext* context_of(const std::vector<HeldSlice>& slices) {
  GpuContext* context = nullptr;
  for (const HeldSlice& held : slices) {
    const Gpu* gpu = Gpu::of(held.slice.device);
    if (gpu == nullptr || (context != nullptr && context != &gpu->context())) return nullptr;
    context = &gpu->context();
  }
  return context;
}

}  // namespace

/// Gives the new bytes of cells that are replaced outright. One instance for each thread.
class GpuReplay::Replacements {
 public:
  explicit Replacements(const UpdateSource& update_source)
      : reader_(update_source.source != nullptr ? update_source.source->reader() : nullptr) {
    if (update_source.chain != nullptr) replayer_.emplace(*update_source.chain);
  }

  ByteView read(const Cell& cell) {
    if (reader_) return reader_->read(cell);
    replayer_->rebuild(cell, bytes_.reset(cell.size));
    return bytes_;
  }

 private:
  std::unique_ptr<Source::Reader> reader_;
  std::optional<CellReplayer> replayer_;
  Buffer<uint8_t> bytes_;
};

namespace {

/// A cell that a GPU holds, and what happens to it.
struct PlannedCell {
  enum class Fate : uint8_t { kStays, kPatched, kReplaced };

  size_t number;
  Fate fate;
  Cell renewed;  ///< The same cell, with its tensor numbered as in the update source.
  std::vector<HeldSlice> slices;
  uint8_t* scratch = nullptr;
};

PlannedCell plan_cell(const UpdateSource& update_source, const GpuReplay::Layout& layout,
                      size_t number) {
  using Fate = PlannedCell::Fate;
  const Cell& cell = layout.cells[number];
  PlannedCell plan = {number, Fate::kStays, cell, layout.slices_of(number)};
  if (const std::optional<size_t> t = update_source.find_in_source(layout.schema[cell.tensor])) {
    plan.fate = Fate::kReplaced;
    plan.renewed.tensor = *t;
  } else if (update_source.chain != nullptr && update_source.chain->touches(cell)) {
    plan.fate = update_source.chain->replaces(cell) ? Fate::kReplaced : Fate::kPatched;
  }
  return plan;
}

struct CellBatch {
  GpuContext* context;
  std::vector<PlannedCell> cells = {};
  size_t scratch_bytes = 0;
  size_t cost = 0;
};

}  // namespace

std::optional<size_t> UpdateSource::find_in_source(const TensorInfo& tensor) const {
  if (source == nullptr) return std::nullopt;
  const std::optional<size_t> t = find_tensor(source->schema(), tensor.name);
  return t && source->schema()[*t] == tensor ? t : std::nullopt;
}

/// Finds room for the changes until they are written. Threads may share it.
class GpuReplay::Budget {
 public:
  /// Adds `bytes` of weights on a GPU to that GPU's budget. An engine's caches fill the GPU, so
  /// changes may take only a share of the weights' size there.
  void count(GpuContext& context, uint64_t bytes) {
    Account& account = accounts_[&context];
    account.on_gpu += bytes / 16;
    account.slab_size =
        std::min(account.slab_size + GpuQueue::room_for<uint8_t>(bytes), kSlabBytes);
  }

  /// Null if the budget is spent, or the GPU is full.
  gpu::Memory on_gpu(GpuQueue& queue, size_t size) {
    std::unique_lock lock(mutex_);
    uint64_t& left = accounts_.at(&queue.context()).on_gpu;
    if (size > left) return nullptr;
    left -= size;
    lock.unlock();
    try {
      return queue.allocate(size);
    } catch (const OutOfMemory&) {
      lock.lock();
      left = 0;
      return nullptr;
    }
  }

  /// Gives an entry its place in a slab of pinned memory.
  void pin(GpuEdits::Entry& entry) {
    const std::scoped_lock lock(mutex_);
    Account& account = accounts_.at(&entry.holder->context());
    const size_t size = GpuQueue::room_for<uint8_t>(entry.bytes());
    if (!account.slab || account.slab_used + size > account.slab_size) {
      account.slab = entry.holder->context().borrow_pinned(std::max(account.slab_size, size));
      account.slab_used = 0;
    }
    entry.memory = account.slab;
    entry.is_pinned = true;
    entry.list.data =
        account.slab.get() + std::exchange(account.slab_used, account.slab_used + size);
  }

 private:
  static constexpr size_t kSlabBytes = 16 << 20;
  struct Account {
    uint64_t on_gpu = kLeastGpuBudget;
    size_t slab_size = 0;
    gpu::Memory slab;
    size_t slab_used = 0;
  };

  std::mutex mutex_;
  std::map<GpuContext*, Account> accounts_;
};

/// Replays one batch of cells after another. One instance for each thread.
class GpuReplay::Worker {
 public:
  Worker(GpuReplay& replay, const Layout& layout, Budget& budget, const GpuAccess& access,
         size_t scratch_bytes, Purpose purpose)
      : replay_(replay),
        layout_(layout),
        budget_(budget),
        purpose_(purpose),
        replacements_(replay.update_source_),
        scratch_(replay.update_source_.chain, scratch_bytes),
        queues_(access) {}

  void run(CellBatch& batch) {
    GpuQueue& queue = queues_[*batch.context];
    scratch_.begin(queue);
    for (PlannedCell& plan : batch.cells) {
      if (plan.fate == Fate::kPatched) plan.scratch = scratch_.add(plan.renewed, plan.slices);
    }
    scratch_.replay();
    keep(queue, measure(queue, batch));
    for (const PlannedCell& plan : batch.cells) {
      if (plan.fate == Fate::kReplaced) replace(queue, plan);
      add_up(plan);
    }
    queue.wait();
  }

  /// Moves the worker's entries and postponed cells to the replay.
  void hand_over() {
    for (GpuEdits::Entry& entry : entries_) replay_.edits_.add(std::move(entry));
    std::ranges::move(postponed_, std::back_inserter(replay_.postponed_));
  }

 private:
  using Fate = PlannedCell::Fate;
  /// A slice that the patches change, and the comparison that found the changes.
  struct Changed {
    GpuEdits::Entry entry;
    gpu::CompareTask task;
  };

  gpu::CompareTask task_of(const PlannedCell& plan, const StridedSlice& slice) const {
    const Chain* chain = replay_.update_source_.chain;
    const uint8_t* fresh =
        plan.scratch != nullptr ? plan.scratch + slice.offset_in(plan.renewed) : nullptr;
    return compare_task(slice.region(), fresh,
                        layout_.schema[layout_.cells[plan.number].tensor].dtype,
                        chain != nullptr ? chain->last().codec : Codec::kAbsolute);
  }

  static GpuEdits::Entry entry_of(const PlannedCell& plan, const StridedSlice& slice,
                                  const gpu::CompareTask& task) {
    return {.number = plan.number,
            .offset = static_cast<uint32_t>(slice.offset_in(plan.renewed)),
            .holder = Gpu::of(slice.device)->shared_from_this(),
            .to = task.held,
            .list = task.list,
            .count = task.count};
  }

  /// The room for a list of `count` changes, or 0 if the whole new bytes are smaller, as in an
  /// Edit.
  static uint32_t room_for(uint32_t count, const gpu::CompareTask& task) {
    return count * (sizeof(uint16_t) + task.list.width) <= held_bytes(task.held) ? count : 0;
  }

  /// If a cell has one slice and one patch touches it, the patch tells the number of changes. The
  /// measuring comparison can then fill the cell's list too. Returns the memory for such lists.
  gpu::Memory foresee(GpuQueue& queue, const CellBatch& batch, std::span<gpu::CompareTask> tasks) {
    size_t size = 0;
    gpu::CompareTask* task = tasks.data();
    for (const PlannedCell& plan : batch.cells) {
      if (plan.scratch != nullptr && plan.slices.size() == 1 && plan.slices.front().is_written)
        task->list.room = room_for(scratch_.changes_of_one_patch(plan.scratch), *task);
      size += GpuQueue::room_for<uint8_t>(task->list.bytes());
      task += plan.slices.size();
    }
    gpu::Memory memory = size != 0 ? budget_.on_gpu(queue, size) : nullptr;
    uint8_t* next = memory.get();
    for (gpu::CompareTask& each : tasks) {
      if (!memory) each.list.room = 0;
      each.list.data = std::exchange(next, next + GpuQueue::room_for<uint8_t>(each.list.bytes()));
    }
    return memory;
  }

  /// Hashes every slice and counts its changes. Returns the changed slices that have no list yet.
  std::vector<Changed> measure(GpuQueue& queue, const CellBatch& batch) {
    std::vector<gpu::CompareTask> tasks;
    for (const PlannedCell& plan : batch.cells) {
      for (const HeldSlice& held : plan.slices) tasks.push_back(task_of(plan, held.slice));
    }
    const gpu::Memory lists = foresee(queue, batch, tasks);
    const Mirrored<gpu::CompareTask> results = queue.start(tasks);
    queue.receive(results);
    queue.wait();
    std::vector<Changed> changed;
    const gpu::CompareTask* next = results.on_host.data();
    for (const PlannedCell& plan : batch.cells) {
      Done& done = replay_.done_[plan.number];
      for (const HeldSlice& held : plan.slices) {
        const gpu::CompareTask& task = *next++;
        done.remainders.push_back({task.before, task.after});
        if (!held.is_written || task.count == 0) continue;
        done.is_written = true;
        GpuEdits::Entry entry = entry_of(plan, held.slice, task);
        if (task.count <= task.list.room) {
          entry.memory = lists;
          entries_.push_back(std::move(entry));
        } else {
          entry.list.room = room_for(task.count, task);
          changed.push_back({std::move(entry), task});
        }
      }
    }
    return changed;
  }

  /// Takes the changes out of the scratch memory. Changes for which the GPU has no room pass
  /// through the queue's buffer to pinned memory, a bufferful at a time.
  void keep(GpuQueue& queue, std::vector<Changed> changed) {
    const auto room_of = [](const Changed& each) {
      return GpuQueue::room_for<uint8_t>(each.entry.bytes());
    };
    size_t size = 0;
    for (const Changed& each : changed) size += room_of(each);
    if (size == 0) return;
    const gpu::Memory memory = budget_.on_gpu(queue, size);
    size_t at = 0;
    for (Changed& each : changed) {
      if (memory) {
        each.entry.memory = memory;
        each.entry.list.data = memory.get() + std::exchange(at, at + room_of(each));
      } else {
        budget_.pin(each.entry);
      }
    }
    for (std::span<const Changed> rest = changed; !rest.empty();) {
      size_t count = 0;
      size_t room = 0;
      for (; count < rest.size() && room < GpuQueue::kBufferBytes / 4; ++count)
        room += memory ? 0 : room_of(rest[count]);
      extract(queue, rest.first(count), room);
      rest = rest.subspan(count);
    }
    for (Changed& each : changed) entries_.push_back(std::move(each.entry));
  }

  static void extract(GpuQueue& queue, std::span<const Changed> changed, size_t pinned_room) {
    const size_t wholes =
        std::ranges::count_if(changed, &GpuEdits::Entry::is_whole, &Changed::entry);
    queue.begin(GpuQueue::room_for<gpu::CompareTask>(changed.size() - wholes) +
                GpuQueue::room_for<gpu::CopyTask>(wholes) + pinned_room);
    const auto lists = queue.place<gpu::CompareTask>(changed.size() - wholes);
    const auto copies = queue.place<gpu::CopyTask>(wholes);
    std::vector<uint8_t*> places;
    std::vector<const gpu::CompareTask*> counted;
    for (const auto& [entry, task] : changed) {
      uint8_t* place = places.emplace_back(
          entry.is_pinned ? queue.place<uint8_t>(entry.bytes()).on_gpu.data() : entry.list.data);
      if (entry.is_whole()) {
        copies.on_host[places.size() - counted.size() - 1] = {
            without_gaps(laid_out_at(task.fresh, task.held)), flat_region(place, entry.bytes())};
      } else {
        gpu::CompareTask& again = lists.on_host[counted.size()] = task;
        again.list = entry.list;
        again.list.data = place;
        counted.push_back(&task);
      }
    }
    queue.send(lists);
    queue.send(copies);
    queue.run(lists.on_gpu);
    queue.run(copies.on_gpu);
    queue.receive(lists);
    for (size_t i = 0; i < changed.size(); ++i) {
      const GpuEdits::Entry& entry = changed[i].entry;
      if (entry.is_pinned) queue.copy(entry.list.data, places[i], entry.bytes());
    }
    queue.wait();
    for (size_t i = 0; i < counted.size(); ++i) {
      const gpu::CompareTask& again = lists.on_host[i];
      if (again.count != counted[i]->count || again.before != counted[i]->before)
        throw BaseMismatch("the weights changed while they were being read");
    }
  }

  /// The host decodes the cell and hashes it. Only slices whose hash differs are written.
  void replace(GpuQueue& queue, const PlannedCell& plan) {
    const UpdateSource& update_source = replay_.update_source_;
    const bool is_anchor = update_source.chain == nullptr || !update_source.chain->first().base;
    const ByteView cell = replacements_.read(plan.renewed);
    Done& done = replay_.done_[plan.number];
    done.is_replaced = true;
    Postponed later = {plan.renewed, {}};
    for (size_t p = 0; p < plan.slices.size(); ++p) {
      const StridedSlice& slice = plan.slices[p].slice;
      const ByteView bytes = slice.take_from(plan.renewed, cell, bytes_);
      Remainders& remainders = done.remainders[p];
      remainders.after = slice.remainder(bytes);
      if (remainders.after == remainders.before || !plan.slices[p].is_written) continue;
      if (purpose_ == Purpose::kSurvey) {
        done = {};
        return;
      }
      done.is_written = true;
      GpuEdits::Entry entry = entry_of(plan, slice, task_of(plan, slice));
      entry.memory = budget_.on_gpu(queue, bytes.size());
      if (entry.memory) {
        entry.list.data = entry.memory.get();
        queue.write(flat_region(entry.list.data, bytes.size()), bytes);
      } else if (is_anchor) {
        later.slices.push_back(slice);
        continue;
      } else {
        budget_.pin(entry);
        std::ranges::copy(bytes, entry.list.data);
      }
      entries_.push_back(std::move(entry));
    }
    if (!later.slices.empty()) postponed_.push_back(std::move(later));
  }

  void add_up(const PlannedCell& plan) const {
    Done& done = replay_.done_[plan.number];
    for (size_t p = 0; p < done.remainders.size(); ++p) {
      const StridedSlice& slice = plan.slices[p].slice;
      const uint64_t rest =
          plan.renewed.offset + plan.renewed.size - slice.end() * slice.memory.width;
      done.of_cell.before ^= crc::join(done.remainders[p].before, 0, rest);
      done.of_cell.after ^= crc::join(done.remainders[p].after, 0, rest);
    }
  }

  GpuReplay& replay_;
  const Layout& layout_;
  Budget& budget_;
  const Purpose purpose_;
  Replacements replacements_;
  Buffer<uint8_t> bytes_;
  std::vector<GpuEdits::Entry> entries_;
  std::vector<Postponed> postponed_;
  GpuScratch scratch_;
  GpuQueues queues_;  ///< Destroyed first, since queued work uses the memory above.
};

GpuReplay::GpuReplay(const UpdateSource& update_source, const Layout& layout,
                     const Execution& execution, Purpose purpose)
    : update_source_(update_source) {
  GpuAccess access;
  Budget budget;
  std::vector<std::pair<GpuContext*, PlannedCell>> plans;
  uint64_t total = 0;
  for (size_t number = 0; number < layout.cells.size(); ++number) {
    GpuContext* context = context_of(layout.slices_of(number));
    if (context == nullptr) continue;
    for (const HeldSlice& held :
         plans.emplace_back(context, plan_cell(update_source, layout, number)).second.slices) {
      access.add(*Gpu::of(held.slice.device));
      budget.count(*context, held.slice.bytes());
    }
    total += layout.cells[number].size;
  }
  if (plans.empty()) return;

  const unsigned threads =
      std::min<size_t>(threads_for(execution, total), kScratchBytes / kCellBytes);
  const size_t most_cost = std::min<uint64_t>(kScratchBytes, total / 2) / threads;
  std::vector<CellBatch> batches;
  std::map<GpuContext*, size_t> open;
  for (auto& [context, plan] : plans) {
    // A cell that only needs a hash takes no scratch memory, and little time.
    const size_t size = GpuScratch::room_for(plan.renewed);
    const size_t cost = plan.fate == PlannedCell::Fate::kStays ? size / 8 : size;
    if (!open.contains(context) || batches[open[context]].cost + cost > most_cost) {
      open[context] = batches.size();
      batches.push_back({context});
    }
    CellBatch& batch = batches[open[context]];
    batch.cost += cost;
    batch.scratch_bytes += plan.fate == PlannedCell::Fate::kPatched ? size : 0;
    batch.cells.push_back(std::move(plan));
  }

  done_.resize(layout.cells.size());
  const size_t scratch_bytes =
      std::ranges::max_element(batches, {}, &CellBatch::scratch_bytes)->scratch_bytes;
  std::vector<std::unique_ptr<Worker>> workers(threads);
  parallel_for(batches.size(), threads, [&](size_t b, unsigned thread) {
    if (!workers[thread])
      workers[thread] =
          std::make_unique<Worker>(*this, layout, budget, access, scratch_bytes, purpose);
    workers[thread]->run(batches[b]);
  });
  for (std::unique_ptr<Worker>& worker : workers) {
    if (worker) std::exchange(worker, nullptr)->hand_over();
  }
  edits_.sort();
  edits_.get_ready();
  spare_queues_.resize(std::min<size_t>(threads, postponed_.size()));
  for (auto& queues : spare_queues_) {
    for (const auto& [context, batch] : open)
      queues.try_emplace(context, *context).first->second.begin(GpuQueue::kBufferBytes);
  }
}

void GpuReplay::write() const {
  edits_.write();
  if (postponed_.empty()) return;
  GpuAccess access;
  for (const Postponed& later : postponed_) {
    for (const StridedSlice& slice : later.slices) access.add(*Gpu::of(slice.device));
  }
  std::vector<Replacements> replacements;
  std::vector<Buffer<uint8_t>> scratch(spare_queues_.size());
  for (auto& queues : spare_queues_) {
    replacements.emplace_back(update_source_);
    for (auto& [context, queue] : queues) queue.follow(access);
  }
  // For each GPU, the first thread's queue waits for the queues of all threads.
  const auto wait = [&] {
    for (auto& [context, first] : spare_queues_.front()) {
      std::vector<GpuQueue*> others;
      for (size_t thread = 1; thread < spare_queues_.size(); ++thread)
        others.push_back(&spare_queues_[thread].at(context));
      first.wait_with(others);
    }
  };
  try {
    parallel_for(postponed_.size(), spare_queues_.size(), [&](size_t i, unsigned thread) {
      const auto& [cell, slices] = postponed_[i];
      const ByteView bytes = replacements[thread].read(cell);
      for (const StridedSlice& slice : slices) {
        spare_queues_[thread]
            .at(&Gpu::of(slice.device)->context())
            .write(region_of(slice.memory), slice.take_from(cell, bytes, scratch[thread]));
      }
    });
  } catch (...) {
    wait();
    throw;
  }
  wait();
}

bool GpuReplay::free() {
  const bool had_any = !edits_.empty() || !postponed_.empty();
  edits_ = {};
  postponed_.clear();
  spare_queues_.clear();
  return had_any;
}

}  // namespace weightpulse
