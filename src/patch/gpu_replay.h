#pragma once

#include <deque>

#include "patch/gpu_edits.h"
#include "tensor/strided_slice.h"

namespace weightpulse {

class Chain;

/// Where new bytes come from: a chain of patches or a source. With neither, nothing changes.
struct UpdateSource {
  const Chain* chain = nullptr;
  const Source* source = nullptr;  ///< Tensors that the source lacks stay unchanged.

  /// The index of `tensor` in `source`, if `source` has it with the same dtype and shape.
  std::optional<size_t> find_in_source(const TensorInfo& tensor) const;
};

/// Memory that holds some or all of a cell.
struct HeldSlice {
  StridedSlice slice;
  bool is_written = true;
};

/// Finds an update source's changes to cells on GPUs. The weights never come to the host.
///
/// A GPU copies a batch of cells to scratch memory, applies each patch there in turn, and compares
/// the result with the live cells. That gives one list of changes however many patches there are.
class GpuReplay {
 public:
  /// The cells to replay, and where each lies. Must stay valid until the constructor returns.
  struct Layout {
    const Schema& schema;
    const std::vector<Cell>& cells;
    std::function<std::vector<HeldSlice>(size_t number)> slices_of;
  };
  enum class Purpose : uint8_t {
    kWrite,
    kSurvey,  ///< Writes nothing. Cells that differ from a source are left to the host.
  };
  struct Done {
    /// The remainders of each slice, as StridedSlice::remainder gives them.
    std::vector<Remainders> remainders;
    Remainders of_cell = {};  ///< For the whole cell, with zeros where no slice lies.
    bool is_written = false;
    bool is_replaced = false;  ///< The cell's new bytes do not depend on its old bytes.
  };

  GpuReplay() = default;
  /// Reads all of the cells and writes nothing. The chain or source of `update_source` must outlive
  /// the GpuReplay. Throws CorruptData.
  GpuReplay(const UpdateSource& update_source, const Layout& layout, const Execution& execution,
            Purpose purpose = Purpose::kWrite);

  /// Null if the cell is left to the host, as when no single GPU holds all of the cell's slices.
  const Done* find(size_t number) const {
    return done_.empty() || done_[number].remainders.empty() ? nullptr : &done_[number];
  }
  bool has_cells() const { return !done_.empty(); }
  const GpuEdits& edits() const { return edits_; }

  void write() const;
  /// Frees all that `write` needs. Returns whether there was anything.
  bool free();

 private:
  /// A cell of an anchor for which the GPU had no room. Keeping all such cells on the host would
  /// take a second copy of the model, so `write` decodes the cell again.
  struct Postponed {
    Cell cell;  ///< With its tensor numbered as in the update source.
    std::vector<StridedSlice> slices;
  };
  class Budget;
  class Replacements;
  class Worker;

  UpdateSource update_source_;
  std::vector<Done> done_;
  GpuEdits edits_;
  std::vector<Postponed> postponed_;
  /// Queues for `postponed_`, by thread and GPU, made early so that `write` allocates nothing.
  mutable std::deque<std::map<GpuContext*, GpuQueue>> spare_queues_;
};

}  // namespace weightpulse
