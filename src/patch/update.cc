#include "patch/update.h"

#include "base/text.h"
#include "patch/collector.h"
#include "patch/scatter.h"
#include "tensor/memory_source.h"

namespace weightpulse {

struct Update::State {
  struct Write {
    Cell cell;
    size_t number;  ///< The number of the cell.
    Edit edit = {};
    /// Whether `commit` decodes the cell again. Keeping an anchor's cells would copy the model.
    bool from_patch = false;
    /// Set if a `from_patch` cell is nearly right: `shortcut` should give it this remainder.
    std::optional<uint64_t> remainder = {};
    Edit shortcut = {};

    /// Writes `shortcut`, and returns whether the cell is now right. The cell's old bytes were
    /// never proved, so the result must be hashed.
    bool take_shortcut(uint8_t* address) const {
      if (!remainder) return false;
      shortcut.write_to(address);
      return kernels::active().remainder({address, cell.size}) == remainder;
    }
    /// Writes the cell's changes, except for any that wait on a GPU.
    void run(CellReplayer& replayer, uint8_t* address) const {
      if (from_patch) {
        replayer.rebuild(cell, {address, cell.size});
      } else {
        edit.write_to(address);
      }
    }
    bool is_dense() const { return from_patch || !edit.whole().empty(); }
  };

  /// Calls `visit` for each region of the cell that has changes on a GPU, with the region's offset
  /// in the cell and its changes.
  void visit_gpu_changes(const Write& write, GpuQueues& queues,
                         const std::function<void(size_t, const Changes&)>& visit) const {
    Changes changes;
    for (const GpuEdits::Entry& entry : gpu_replay.edits().of(write.number)) {
      entry.read(queues[entry.holder->context()], changes);
      visit(entry.offset, changes);
    }
  }

  /// How many lanes a write changes. Where bytes are kept whole, counts elements of `unit` bytes.
  uint64_t count_of(const Write& write, unsigned unit) const {
    if (write.is_dense()) return write.cell.size / unit;
    uint64_t count = write.edit.changes().count();
    for (const GpuEdits::Entry& entry : gpu_replay.edits().of(write.number))
      count += entry.is_whole() ? entry.bytes() / unit : entry.count;
    return count;
  }

  Chain chain;
  std::shared_ptr<const MemoryTarget> target;
  unsigned threads;
  std::vector<Write> writes = {};
  mutable GpuReplay gpu_replay = {};
  mutable bool is_freed = false;  ///< Whether the changes in `gpu_replay` have been freed.
  mutable std::shared_mutex freeing = {};
};

void free_gpu_memory(const Update::State& committed) {
  // A forked child, which can use no GPU, would wait here for the threads of its parent.
  if (!committed.gpu_replay.has_cells()) return;
  const std::scoped_lock lock(committed.freeing);
  committed.is_freed |= committed.gpu_replay.free();
}

namespace {

void check_ties_agree(const MemoryTarget& target, const Chain& chain) {
  const Index& index = chain.last();
  for (size_t t = 0; t < index.schema.size(); ++t) {
    const size_t first = target.ties()[t];
    if (index.crcs[t] == index.crcs[first]) continue;
    throw SchemaMismatch(concat("tensors ", quote(index.schema[first].name), " and ",
                                quote(index.schema[t].name), " share memory here, but ",
                                chain.label(), " gives them different contents; untie them"));
  }
}

/// If the held cell is nearly right, keeps its few changes, so that the commit need not decode the
/// cell again. This helps a worker that joins with a related model.
void find_shortcut(Update::State::Write& write, const StridedSlice& slice, DType dtype,
                   const CellReplayer::Result& result, CellReplayer& replayer) {
  constexpr size_t kSampleBytes = 4096;
  constexpr size_t kMaxShare = 8;
  if (slice.device != nullptr) return;
  const ByteView held(slice.memory.data, write.cell.size);
  const size_t sample = std::min(held.size(), kSampleBytes);
  size_t differing = 0;
  for (size_t i = 0; i < sample; ++i) differing += held[i] != result.bytes[i] ? 1 : 0;
  if (differing > sample / kMaxShare) return;
  Edit edit = replayer.edit_of(result, held, dtype);
  if (edit.footprint() > held.size() / kMaxShare) return;
  write.shortcut = std::move(edit);
  write.remainder = result.remainders.after;
}

}  // namespace

Update prepare(std::span<const Patch> patches, std::shared_ptr<const MemoryTarget> weights,
               const Execution& execution) {
  auto state =
      std::make_shared<Update::State>(Chain(patches), std::move(weights), execution.threads);
  const Chain& chain = state->chain;
  const MemoryTarget& target = *state->target;
  check_same_schema(chain.last().schema, chain.label(), target.schema(), "these weights");
  check_ties_agree(target, chain);

  // A tensor that is tied only in the patch is still written twice, so it is listed twice.
  const Ties ties = common_ties(chain.ties(&target), target.ties());
  std::vector<Update::State::Write>& writes = state->writes;
  const std::vector<Cell> cells = cells_of(target.schema(), ties);
  writes.reserve(cells.size());
  for (const Cell& cell : cells) writes.push_back({cell, writes.size()});
  const auto slices_of = [&](size_t i) {
    const size_t t = cells[i].tensor;
    std::vector<HeldSlice> held;
    if (!target.is_on_gpu(t)) return held;
    for (const StridedSlice& slice : target.slices(cells[i]))
      held.push_back({slice, target.ties()[t] == t});
    return held;
  };
  const auto on_gpus = [&]() -> const GpuReplay& {
    return state->gpu_replay = GpuReplay({&chain}, {target.schema(), cells, slices_of}, execution);
  };
  replay_and_prove(
      chain, &target, ties, execution, "verifying",
      [&](size_t i, ByteView old, const CellReplayer::Result& result, CellReplayer& replayer) {
        const size_t t = writes[i].cell.tensor;
        if (target.ties()[t] != t) return;
        writes[i].from_patch = result.from_patch;
        const DType dtype = target.schema()[t].dtype;
        if (result.from_patch) {
          if (target.is_flat(t))
            find_shortcut(writes[i], target.slice(cells[i]), dtype, result, replayer);
        } else {
          writes[i].edit = replayer.edit_of(result, old, dtype);
        }
      },
      on_gpus);
  for (Update::State::Write& write : writes) {
    const GpuReplay::Done* done = state->gpu_replay.find(write.number);
    if (done != nullptr) write.from_patch = done->is_written && done->is_replaced;
  }
  std::erase_if(writes, [&](const auto& write) {
    const GpuReplay::Done* done = state->gpu_replay.find(write.number);
    return done != nullptr ? !done->is_written : !write.from_patch && write.edit.empty();
  });
  return Update(std::move(state));
}

Update prepare(std::span<const Patch> patches, const MutableWeights& weights,
               const Execution& execution) {
  return prepare(patches, std::make_shared<MemoryTarget>(weights, Chain(patches).last().schema),
                 execution);
}

Update prepare(const Patch& patch, const MutableWeights& weights, const Execution& execution) {
  return prepare({&patch, 1}, weights, execution);
}

void apply(const Patch& patch, const MutableWeights& weights, const Execution& execution) {
  prepare(patch, weights, execution).commit();
}

void Update::commit() const {
  const InterruptScope uninterrupted({});
  std::vector<Cell> cells;
  std::vector<const State::Write*> by_host;
  for (const State::Write& write : state_->writes) {
    if (state_->gpu_replay.find(write.number) != nullptr) continue;
    cells.push_back(write.cell);
    by_host.push_back(&write);
  }
  for_each_cell(cells, {state_->threads}, "committing", [&] {
    return [&, replayer = CellReplayer(state_->chain), scatter = Scatter(),
            reader = state_->target->reader(), bytes = Buffer<uint8_t>()](size_t i) mutable {
      const State::Write& write = *by_host[i];
      if (!state_->target->is_flat(write.cell.tensor)) {
        const std::vector<StridedSlice> slices = state_->target->slices(write.cell);
        if (!write.is_dense() && slices.front().device == nullptr)
          return scatter.add(write.cell, slices, write.edit.changes());
        bytes.reset(write.cell.size);
        if (!write.is_dense()) std::ranges::copy(reader->read(write.cell), bytes.begin());
        write.run(replayer, bytes.data());
        return scatter.add(write.cell, slices, bytes);
      }
      const StridedSlice slice = state_->target->slice(write.cell);
      if (slice.device == nullptr) {
        if (!write.take_shortcut(slice.memory.data)) write.run(replayer, slice.memory.data);
      } else if (write.from_patch) {
        write.run(replayer, bytes.reset(write.cell.size).data());
        slice.write(bytes);
      } else {
        scatter.add(slice, slice.memory.data, write.edit);
        scatter.flush();
      }
    };
  });
  const std::shared_lock lock(state_->freeing);
  state_->gpu_replay.write();
}

Digest Update::target() const { return state_->chain.last().target; }

std::vector<std::string> Update::changed_tensors() const {
  const MemoryTarget& target = *state_->target;
  std::vector<bool> written(target.schema().size());
  for (const State::Write& write : state_->writes) written[write.cell.tensor] = true;
  std::vector<std::string> names;
  for (size_t t = 0; t < written.size(); ++t) {
    if (written[target.ties()[t]]) names.push_back(target.schema()[t].name);
  }
  return names;
}

TensorChanges Update::changes(std::string_view name) const {
  const std::shared_lock lock(state_->freeing);
  if (state_->is_freed)
    throw Conflict("the update's changes have left the GPU; ask for them before the next fetch");
  const MemoryTarget& target = *state_->target;
  const std::optional<size_t> found = find_tensor(target.schema(), name);
  if (!found) throw NotFound(concat("the update has no tensor ", quote(name)));
  const TensorInfo& tensor = target.schema()[*found];
  const size_t t = target.ties()[*found];
  const auto writes = std::ranges::equal_range(state_->writes, t, {},
                                               [](const auto& write) { return write.cell.tensor; });
  const unsigned unit = element_bytes(tensor.dtype);
  uint64_t count = 0;
  for (const State::Write& write : writes) count += state_->count_of(write, unit);

  const GpuAccess none;
  GpuQueues queues(none);
  CellReplayer replayer(state_->chain);
  const std::unique_ptr<Source::Reader> reader = target.reader();
  if (count * (sizeof(int64_t) + unit) > tensor.bytes()) {
    TensorChanges whole = {tensor, true, {}, Bytes(tensor.bytes())};
    for (const Cell& cell : cells_of({tensor}, {0}))
      std::ranges::copy(reader->read({t, cell.offset, cell.size}), &whole.values[cell.offset]);
    for (const State::Write& write : writes) {
      uint8_t* cell = &whole.values[write.cell.offset];
      write.run(replayer, cell);
      if (write.from_patch) continue;
      state_->visit_gpu_changes(write, queues, [&](size_t offset, const Changes& changes) {
        changes.write_to(cell + offset);
      });
    }
    return whole;
  }
  Collector collector(tensor);
  Buffer<uint32_t> positions;
  const auto collect = [&](size_t offset, const Changes& changes) {
    changes.positions(positions.reset(changes.count()));
    collector.add(offset, {positions, changes.values()}, changes.width());
  };
  for (const State::Write& write : writes) {
    collector.open(write.cell, reader->read(write.cell));
    if (write.is_dense()) {
      write.run(replayer, collector.cover(0, write.cell.size).data());
    } else {
      collect(0, write.edit.changes());
      state_->visit_gpu_changes(write, queues, collect);
    }
    collector.close();
  }
  return collector.finish();
}

}  // namespace weightpulse
