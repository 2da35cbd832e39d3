#include "patch/pinned.h"

#include <ranges>

namespace weightpulse {

PinnedSnapshot::PinnedSnapshot(const Snapshot& snapshot) : snapshot_(snapshot) {
  schema_ = snapshot.source().schema();
  ties_ = snapshot.source().ties();
}

std::unique_ptr<Source::Reader> PinnedSnapshot::reader() const {
  return std::make_unique<CopyingReader>([this](const Cell& cell, MutableByteView out) {
    const std::shared_lock lock(mutex_);
    std::copy_n(snapshot_.source().address(cell), cell.size, out.begin());
    const auto found = overwritten_.find({cell.tensor, cell.offset});
    if (found == overwritten_.end()) return;
    for (const Edit& edit : std::views::reverse(found->second)) edit.write_to(out.data());
  });
}

void PinnedSnapshot::swap_with(Edits& edits, const Execution& execution) {
  const std::scoped_lock lock(mutex_);
  snapshot_.swap_with(edits, execution);
  for (size_t i = 0; i < edits.cells.size(); ++i) {
    if (!edits.edits[i].empty())
      overwritten_[{edits.cells[i].tensor, edits.cells[i].offset}].push_back(edits.edits[i].copy());
  }
}

}  // namespace weightpulse
