#include "patch/update.h"

#include "base/text.h"
#include "patch/collector.h"
#include "patch/scatter.h"
#include "tensor/memory_source.h"

namespace weightpulse {

struct Update::State {
  struct Write {
    Cell cell;
    size_t number;  ///< Of the cell.
    Edit edit = {};
    /// Decoded again by `commit`: keeping it would cost a second copy of the model for an anchor.
    bool from_patch = false;
    /// If such a cell is nearly right already, `shortcut` should give it this remainder instead.
    std::optional<uint64_t> remainder = {};
    Edit shortcut = {};

    /// The old bytes were never proved, so the new ones are.
    bool take_shortcut(uint8_t* address) const {
      if (!remainder) return false;
      shortcut.write_to(address);
      return kernels::active().remainder({address, cell.size}) == remainder;
    }
    /// All but what waits on a GPU.
    void run(CellReplayer& replayer, uint8_t* address) const {
      if (from_patch) {
        replayer.rebuild(cell, {address, cell.size});
      } else {
        edit.write_to(address);
      }
    }
    bool is_dense() const { return from_patch || !edit.whole().empty(); }
  };

  size_t count_on_gpu(const Write& write) const {
    const GpuReplay::Done* done = far.find(write.number);
    return done != nullptr ? done->count : 0;
  }

  Chain chain;
  std::shared_ptr<const MemoryTarget> target;
  unsigned threads;
  std::vector<Write> writes = {};
  mutable GpuReplay far = {};
  mutable bool is_freed = false;  ///< Of `far.edits`.
  mutable std::shared_mutex freeing = {};
};

void free_gpu_memory(const Update::State& committed) {
  const std::scoped_lock lock(committed.freeing);
  committed.is_freed |= !committed.far.edits.empty();
  committed.far.edits = {};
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

/// Spares the pause a second decoding, for a worker that joins with a related model.
void find_shortcut(Update::State::Write& write, const Panel& panel, DType dtype,
                   const CellReplayer::Result& result, CellReplayer& replayer) {
  constexpr size_t kSampleBytes = 4096;
  constexpr size_t kMaxShare = 8;
  if (panel.device != nullptr) return;
  const ByteView held(panel.memory.data, write.cell.size);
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
  const auto panels_of = [&](size_t i) {
    const size_t t = cells[i].tensor;
    return std::vector<HeldPanel>{{target.panel(cells[i]), target.ties()[t] == t}};
  };
  const auto on_gpus = [&]() -> const GpuReplay& {
    if (chain.first().base && is_on_gpus(target, cells))
      state->far = replay_on_gpus(&chain, cells, panels_of, execution);
    return state->far;
  };
  replay_and_prove(
      chain, &target, ties, execution, "verifying",
      [&](size_t i, ByteView old, const CellReplayer::Result& result, CellReplayer& replayer) {
        const size_t t = writes[i].cell.tensor;
        if (target.ties()[t] != t) return;
        writes[i].from_patch = result.from_patch;
        const DType dtype = target.schema()[t].dtype;
        if (result.from_patch) {
          find_shortcut(writes[i], target.panel(cells[i]), dtype, result, replayer);
        } else {
          writes[i].edit = replayer.edit_of(result, old, dtype);
        }
      },
      on_gpus);
  std::erase_if(writes, [&](const auto& write) {
    return !write.from_patch && write.edit.empty() && state->count_on_gpu(write) == 0;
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
    if (state_->count_on_gpu(write) != 0) continue;
    cells.push_back(write.cell);
    by_host.push_back(&write);
  }
  for_each_cell(cells, {state_->threads}, "committing", [&] {
    return [&, replayer = CellReplayer(state_->chain), scatter = Scatter(),
            bytes = Buffer<uint8_t>()](size_t i) mutable {
      const State::Write& write = *by_host[i];
      const Panel panel = state_->target->panel(write.cell);
      if (panel.device == nullptr) {
        if (!write.take_shortcut(panel.memory.data)) write.run(replayer, panel.memory.data);
      } else if (write.from_patch) {
        write.run(replayer, bytes.reset(write.cell.size).data());
        panel.write(bytes);
      } else {
        scatter.add(panel, panel.memory.data, write.edit);
        scatter.flush();
      }
    };
  });
  const std::shared_lock lock(state_->freeing);
  state_->far.edits.write();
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
  for (const State::Write& write : writes) {
    count += write.is_dense() ? write.cell.size / unit
                              : write.edit.changes().count() + state_->count_on_gpu(write);
  }

  CellReplayer replayer(state_->chain);
  const std::unique_ptr<Source::Reader> reader = target.reader();
  if (count * (sizeof(int64_t) + unit) > tensor.bytes()) {
    TensorChanges whole = {tensor, true, {}, Bytes(tensor.bytes())};
    for (const Cell& cell : cells_of({tensor}, {0}))
      std::ranges::copy(reader->read({t, cell.offset, cell.size}), &whole.values[cell.offset]);
    for (const State::Write& write : writes) {
      uint8_t* cell = &whole.values[write.cell.offset];
      write.run(replayer, cell);
      state_->far.edits.list(write.number, [&](const gpu::Task& task, auto lanes, ByteView values) {
        for (size_t i = 0; i < lanes.size(); ++i)
          std::copy_n(&values[i * task.width], task.width,
                      cell + task.held.skip + size_t{lanes[i]} * task.width);
      });
    }
    return whole;
  }
  Collector collector(tensor);
  Buffer<uint32_t> positions;
  for (const State::Write& write : writes) {
    collector.open(write.cell, reader->read(write.cell));
    if (write.is_dense()) {
      write.run(replayer, collector.cover(0, write.cell.size).data());
    } else {
      const Changes& changes = write.edit.changes();
      changes.positions(positions.reset(changes.count()));
      collector.add(0, {positions, changes.values()}, changes.width());
    }
    state_->far.edits.list(write.number, [&](const gpu::Task& task, auto lanes, ByteView values) {
      collector.add(task.held.skip, {lanes, values}, task.width);
    });
    collector.close();
  }
  return collector.finish();
}

}  // namespace weightpulse
