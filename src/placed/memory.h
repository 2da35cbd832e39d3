#pragma once

#include "patch/replay.h"
#include "tensor/strided_slice.h"

namespace weightpulse {

/// A box that one rank holds. Boxes of one tensor are the same tile, or have no element in common.
struct HeldBox {
  size_t tensor;
  uint64_t tile;
  Placement box;
  bool is_tied = false;  ///< Another box has the same memory, and is written instead.
};

/// The changes that an update source would make to a rank's boxes, worked out but not yet written.
struct Staged {
  /// What to write in one cell.
  struct Write {
    size_t cell;
    /// One for each piece. Empty if the edits would take too much memory; `write` redoes them.
    std::vector<Edit> edits;
  };

  UpdateSource update_source;
  /// Each box's CRC remainder before and after the update, as if the rest of its tensor were zeros.
  std::vector<uint64_t> before;
  std::vector<uint64_t> after;
  std::vector<Write> writes;
  GpuReplay on_gpus = {};
  /// Set by a survey if the differing elements are the source's values in another order.
  bool is_shuffled = false;
};

/// The boxes of one rank, which are read and written one cell of the stream at a time.
class PlacedMemory {
 public:
  enum class Purpose : uint8_t {
    kWrite,
    kSurvey,   ///< The result is never written.
    kOutlive,  ///< The result is written after the update source has gone.
  };

  PlacedMemory(Schema schema, std::vector<HeldBox> parts);

  const Schema& schema() const { return schema_; }
  const std::vector<HeldBox>& parts() const { return parts_; }
  const std::vector<Cell>& cells() const { return cells_; }
  /// A tensor with a cell that this rank holds only in part, if there is one. Relative patches
  /// cannot be decoded against such a cell.
  std::optional<size_t> partly_held() const;

  /// Reads all of the boxes, and writes nothing. The chain or source of `update_source` must
  /// outlive the result, and a chain must not start with an anchor.
  Staged stage(const UpdateSource& update_source, const Execution& execution,
               Purpose purpose = Purpose::kWrite) const;
  void write(const Staged& staged, const Execution& execution) const;
  /// The bytes that `update_source` would give a tensor which lies whole in one row-major box.
  Bytes preview(const UpdateSource& update_source, size_t tensor) const;

 private:
  struct Piece {
    size_t part;
    StridedSlice slice;
  };
  class Stager;

  Schema schema_;
  std::vector<HeldBox> parts_;
  std::vector<Cell> cells_;
  std::vector<std::vector<Piece>> pieces_;  ///< The pieces of each of `cells_`.
};

}  // namespace weightpulse
