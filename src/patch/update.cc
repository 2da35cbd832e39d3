#include <weightpulse/patch.h>

#include "base/text.h"
#include "patch/collector.h"
#include "tensor/memory_source.h"

namespace weightpulse {

struct Update::State {
  struct Write {
    Cell cell;
    Edit edit;
    /// Decoded again by `commit`: keeping it would cost a second copy of the model for an anchor.
    bool from_patch = false;

    void run(CellReplayer& replayer, uint8_t* address) const {
      if (from_patch) {
        replayer.rebuild(cell, {address, cell.size});
      } else {
        edit.write_to(address);
      }
    }
  };

  Chain chain;
  MemoryTarget target;
  unsigned threads;
  std::vector<Write> writes;
};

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

}  // namespace

Update prepare(std::span<const Patch> patches, const MutableWeights& weights,
               const Execution& execution) {
  Chain new_chain(patches);
  MemoryTarget new_target(weights, new_chain.last().schema);
  auto state = std::make_shared<Update::State>(
      Update::State{std::move(new_chain), std::move(new_target), execution.threads, {}});
  const Chain& chain = state->chain;
  const MemoryTarget& target = state->target;
  check_same_schema(chain.last().schema, chain.label(), target.schema(), "these weights");
  check_ties_agree(target, chain);

  // A tensor that is tied only in the patch is still written twice, so it is listed twice.
  const Ties ties = common_ties(chain.ties(&target), target.ties());
  std::vector<Update::State::Write>& writes = state->writes;
  for (const Cell& cell : cells_of(target.schema(), ties)) writes.push_back({cell, {}});
  replay_and_prove(
      chain, &target, ties, execution, "verifying",
      [&](size_t i, ByteView old, const CellReplayer::Result& result, CellReplayer& replayer) {
        const size_t t = writes[i].cell.tensor;
        if (target.ties()[t] != t) return;
        writes[i].from_patch = result.from_patch;
        if (result.from_patch) return;
        writes[i].edit = replayer.edit_of(result, old, target.schema()[t].dtype);
      });
  std::erase_if(writes, [](const auto& write) { return !write.from_patch && write.edit.empty(); });
  return Update(std::move(state));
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
  cells.reserve(state_->writes.size());
  for (const State::Write& write : state_->writes) cells.push_back(write.cell);
  for_each_cell(cells, {state_->threads}, "committing", [&] {
    return [&, replayer = CellReplayer(state_->chain)](size_t i) mutable {
      const State::Write& write = state_->writes[i];
      write.run(replayer, state_->target.address(write.cell));
    };
  });
}

Digest Update::target() const { return state_->chain.last().target; }

std::vector<std::string> Update::changed_tensors() const {
  const MemoryTarget& target = state_->target;
  std::vector<bool> written(target.schema().size());
  for (const State::Write& write : state_->writes) written[write.cell.tensor] = true;
  std::vector<std::string> names;
  for (size_t t = 0; t < written.size(); ++t) {
    if (written[target.ties()[t]]) names.push_back(target.schema()[t].name);
  }
  return names;
}

TensorChanges Update::changes(std::string_view name) const {
  const MemoryTarget& target = state_->target;
  const std::optional<size_t> found = find_tensor(target.schema(), name);
  if (!found) throw NotFound(concat("the update has no tensor ", quote(name)));
  const TensorInfo& tensor = target.schema()[*found];
  const size_t t = target.ties()[*found];
  const auto writes = std::ranges::equal_range(state_->writes, t, {},
                                               [](const auto& write) { return write.cell.tensor; });
  const auto is_dense = [](const State::Write& write) {
    return write.from_patch || !write.edit.whole().empty();
  };
  const unsigned unit = element_bytes(tensor.dtype);
  uint64_t count = 0;
  for (const State::Write& write : writes)
    count += is_dense(write) ? write.cell.size / unit : write.edit.changes().count();

  CellReplayer replayer(state_->chain);
  if (count * (sizeof(int64_t) + unit) > tensor.bytes()) {
    const uint8_t* old = target.address({t, 0, 0});
    TensorChanges whole = {tensor, true, {}, Bytes(old, old + tensor.bytes())};
    for (const State::Write& write : writes) write.run(replayer, &whole.values[write.cell.offset]);
    return whole;
  }
  Collector collector(tensor);
  Buffer<uint32_t> positions;
  for (const State::Write& write : writes) {
    collector.open(write.cell, {target.address(write.cell), write.cell.size});
    if (is_dense(write)) {
      write.run(replayer, collector.cover(0, write.cell.size).data());
    } else {
      const Changes& changes = write.edit.changes();
      changes.positions(positions.reset(changes.count()));
      collector.add(0, {positions, changes.values()}, changes.width());
    }
    collector.close();
  }
  return collector.finish();
}

}  // namespace weightpulse
