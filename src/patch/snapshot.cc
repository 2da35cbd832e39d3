#include "patch/snapshot.h"

namespace weightpulse {

MutableWeights Snapshot::lay_out(const Schema& schema, const Ties& ties,
                                 const std::vector<Gpu*>& gpus, bool is_on_gpus) {
  constexpr uint64_t kAlignment = 64;
  std::vector<std::pair<Gpu*, uint64_t>> places;
  std::map<Gpu*, uint64_t> sizes;
  for (size_t t = 0; t < schema.size(); ++t) {
    Gpu* keeper = gpus.empty() || gpus[t] == nullptr ? nullptr : &gpus[t]->keeper(!is_on_gpus);
    places.push_back(ties[t] == t ? std::pair(keeper, sizes[keeper]) : places[ties[t]]);
    if (ties[t] == t) sizes[keeper] += divide_up(schema[t].bytes(), kAlignment) * kAlignment;
  }
  std::map<Gpu*, uint8_t*> starts;
  for (const auto& [keeper, size] : sizes) {
    if (keeper == nullptr) pages_ = Pages(size);
    starts[keeper] =
        keeper == nullptr ? pages_.data() : allocations_.emplace_back(keeper->allocate(size)).get();
  }
  MutableWeights weights;
  for (const auto& [keeper, offset] : places) {
    const TensorInfo& tensor = schema[weights.size()];
    weights.push_back({tensor,
                       {starts[keeper] + offset, tensor.bytes()},
                       keeper != nullptr ? keeper->shared_from_this() : nullptr});
  }
  return weights;
}

Snapshot::Snapshot(const Source& source, const Ties& ties, const Execution& execution,
                   const std::vector<Gpu*>& gpus, bool is_on_gpus)
    : weights_(lay_out(source.schema(), ties, gpus, is_on_gpus)), target_(weights_) {
  std::vector<Cell> by_host;
  GpuFill fill;
  for (const Cell& cell : cells_of(source.schema(), ties)) {
    const GpuCell from = source.on_gpu(cell);
    const GpuCell to = target_.on_gpu(cell);
    if (from.gpu == nullptr || from.gpu->is_pinned() || to.gpu == nullptr ||
        !from.gpu->is_beside(*to.gpu)) {
      by_host.push_back(cell);
      continue;
    }
    fill.add(from, *to.gpu, {target_.address(cell), cell.size});
  }
  fill.run();
  for_each_cell(by_host, execution, "copying", [&] {
    return [&, reader = source.reader()](size_t i) {
      target_.slice(by_host[i]).write(reader->read(by_host[i]));
    };
  });
}

void Snapshot::swap_with(Edits& edits, const Execution& execution) const {
  const InterruptScope uninterrupted({});
  std::vector<Cell> cells;
  std::vector<Edit*> on_host;
  for (size_t i = 0; i < edits.cells.size(); ++i) {
    if (edits.edits[i].empty()) continue;
    cells.push_back(edits.cells[i]);
    on_host.push_back(&edits.edits[i]);
  }
  for_each_cell(cells, {execution.threads}, "", [&] {
    return [&, scratch = Buffer<uint8_t>()](size_t i) mutable {
      const StridedSlice slice = target_.slice(cells[i]);
      if (slice.device != nullptr) slice.read(scratch);
      on_host[i]->swap_with(slice.device != nullptr ? scratch.data() : slice.memory.data);
      if (slice.device != nullptr) slice.write(scratch);
    };
  });
  edits.on_gpus.swap();
}

}  // namespace weightpulse
