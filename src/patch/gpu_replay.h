#pragma once

#include "codec/changes.h"
#include "tensor/panel.h"

namespace weightpulse {

class Chain;

/// Memory that holds some or all of a cell.
struct HeldPanel {
  Panel panel;
  bool is_written = true;
};

/// What GPUs made of some cells. The host must do the others: those that are not on a GPU, that
/// several patches touch, or of which too much changes.
struct GpuReplay {
  struct Done {
    /// Of each panel, as Panel::remainder gives them.
    std::vector<Remainders> remainders;
    size_t count = 0;  ///< Of the lanes to write.
  };

  /// Null if the cell with this number is left to the host.
  const Done* find(size_t number) const {
    return cells.empty() || cells[number].remainders.empty() ? nullptr : &cells[number];
  }

  std::vector<Done> cells;
  GpuEdits edits;  ///< Their tasks have the numbers of the cells.
};

/// Hashes the panels of each cell, and finds what any `chain` changes in them. Writes nothing.
/// Throws CorruptData.
GpuReplay replay_on_gpus(const Chain* chain, const std::vector<Cell>& cells,
                         const std::function<std::vector<HeldPanel>(size_t number)>& panels_of,
                         const Execution& execution);

}  // namespace weightpulse
