#include "patch/frozen.h"

#include <ranges>

namespace weightpulse {

FrozenSnapshot::FrozenSnapshot(const Snapshot& snapshot) : snapshot_(snapshot) {
  schema_ = snapshot.source().schema();
  ties_ = snapshot.source().ties();
}

std::unique_ptr<Source::Reader> FrozenSnapshot::reader() const {
  return std::make_unique<CopyingReader>([this](const Cell& cell, MutableByteView out) {
    const std::shared_lock lock(mutex_);
    if (const StridedSlice slice = snapshot_.source().slice(cell); slice.device != nullptr) {
      slice.device->read(slice.memory, out);
    } else {
      std::copy_n(slice.memory.data, cell.size, out.begin());
    }
    const auto found = overwritten_.find({cell.tensor, cell.offset});
    if (found == overwritten_.end()) return;
    for (const Edit& edit : std::views::reverse(found->second)) edit.write_to(out.data());
  });
}

void FrozenSnapshot::swap_with(Edits& edits, const Execution& execution) {
  const InterruptScope uninterrupted({});
  const std::scoped_lock lock(mutex_);
  snapshot_.swap_with(edits, execution);
  std::vector<Edit> old(edits.cells.size());
  const GpuAccess none;
  for_each_cell(edits.cells, {execution.threads}, "", [&] {
    return [&, queues = GpuQueues(none), changes = Changes()](size_t i) mutable {
      old[i] = edits.edits[i].copy();
      for (const GpuEdits::Entry& entry : edits.on_gpus.of(i)) {
        entry.read(queues[entry.holder->context()], changes);
        old[i] = Edit(changes);
      }
    };
  });
  for (size_t i = 0; i < old.size(); ++i) {
    if (!old[i].empty())
      overwritten_[{edits.cells[i].tensor, edits.cells[i].offset}].push_back(std::move(old[i]));
  }
}

}  // namespace weightpulse
