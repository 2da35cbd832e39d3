#pragma once

#include <deque>

#include "patch/gpu_edits.h"
#include "tensor/strided_slice.h"

namespace weightpulse {

class Chain;

/// Where new bytes come from. With neither, they are the old ones.
struct UpdateSource {
  const Chain* chain = nullptr;
  const Source* source = nullptr;  ///< Tensors that it lacks stay as they are.

  /// The number that `source` has for a tensor.
  std::optional<size_t> find_in_source(const TensorInfo& tensor) const;
};

/// Memory that holds some or all of a cell.
struct HeldSlice {
  StridedSlice slice;
  bool is_written = true;
};

/// What an update source makes of the cells that lie on GPUs. The weights never come to the host.
///
/// A GPU copies a batch of cells to scratch memory, applies each patch there in turn, and compares
/// the result with the live cells. That gives one list of changes however many patches there are.
class GpuReplay {
 public:
  /// The cells to take, and where each lies. It must outlive the constructor.
  struct Layout {
    const Schema& schema;
    const std::vector<Cell>& cells;
    std::function<std::vector<HeldSlice>(size_t number)> slices_of;
  };
  enum class Purpose : uint8_t {
    kWrite,
    kSurvey,  ///< Nothing will be written, and cells that differ from a source are left to the
              ///< host.
  };
  struct Done {
    /// Of each slice, as StridedSlice::remainder gives them.
    std::vector<Remainders> remainders;
    Remainders of_cell = {};  ///< With zeros where no slice lies.
    bool is_written = false;
    bool is_replaced = false;  ///< Its new bytes do not depend on the old ones.
  };

  GpuReplay() = default;
  /// Reads all of the cells and writes nothing. What `update_source` points to must outlive it.
  /// Throws CorruptData.
  GpuReplay(const UpdateSource& update_source, const Layout& layout, const Execution& execution,
            Purpose purpose = Purpose::kWrite);

  /// Null if the cell is left to the host, since no one GPU holds all of its slices.
  const Done* find(size_t number) const {
    return done_.empty() || done_[number].remainders.empty() ? nullptr : &done_[number];
  }
  bool has_cells() const { return !done_.empty(); }
  const GpuEdits& edits() const { return edits_; }

  void write() const;
  /// Frees all that `write` needs. Returns whether there was anything.
  bool free();

 private:
  /// A cell of an anchor for which the GPU had no room. Keeping all of those on the host would take
  /// a second copy of the model, so `write` decodes it again.
  struct Postponed {
    Cell cell;  ///< As the update source numbers its tensors.
    std::vector<StridedSlice> slices;
  };
  class Budget;
  class Replacements;
  class Worker;

  UpdateSource update_source_;
  std::vector<Done> done_;
  GpuEdits edits_;
  std::vector<Postponed> postponed_;
  /// The queues for those, by thread and GPU. With them in hand, `write` allocates nothing.
  mutable std::deque<std::map<GpuContext*, GpuQueue>> spare_queues_;
};

}  // namespace weightpulse
