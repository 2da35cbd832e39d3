#include "patch/snapshot.h"

namespace weightpulse {

MutableWeights Snapshot::lay_out(const Schema& schema, const Ties& ties) {
  constexpr uint64_t kAlignment = 64;
  std::vector<uint64_t> offsets;
  uint64_t size = 0;
  for (size_t t = 0; t < schema.size(); ++t) {
    offsets.push_back(ties[t] == t ? size : offsets[ties[t]]);
    if (ties[t] == t) size += divide_up(schema[t].bytes(), kAlignment) * kAlignment;
  }
  pages_ = Pages(size);
  MutableWeights weights;
  for (size_t t = 0; t < schema.size(); ++t)
    weights.push_back({schema[t], {pages_.data() + offsets[t], schema[t].bytes()}});
  return weights;
}

Snapshot::Snapshot(const Source& source, const Ties& ties, const Execution& execution)
    : weights_(lay_out(source.schema(), ties)), target_(weights_) {
  const std::vector<Cell> cells = cells_of(source.schema(), ties);
  for_each_cell(cells, execution, "copying", [&] {
    return [&, reader = source.reader()](size_t i) {
      std::ranges::copy(reader->read(cells[i]), target_.address(cells[i]));
    };
  });
}

void Snapshot::swap_with(Edits& edits, const Execution& execution) const {
  const InterruptScope uninterrupted({});
  for_each_cell(edits.cells, {execution.threads}, "", [&] {
    return [&](size_t i) { edits.edits[i].swap_with(target_.address(edits.cells[i])); };
  });
}

}  // namespace weightpulse
