#pragma once

#include "patch/replay.h"
#include "tensor/strided_slice.h"

namespace weightpulse {

/// A box that one rank holds. Boxes of one tensor are the same tile, or have no element in common.
struct HeldBox {
  size_t tensor;
  uint64_t tile;
  Placement box;
  bool is_tied = false;  ///< Another part has the same memory, and is the one that is written.
};

/// What an update source would make of a rank's parts.
struct Staged {
  /// What to write in one cell.
  struct Write {
    size_t cell;
    /// One for each piece. With none, they would take too much memory, and are made again.
    std::vector<Edit> edits;
  };

  UpdateSource update_source;
  /// Each part's CRC remainder, as if the rest of its tensor were zeros.
  std::vector<uint64_t> before;
  std::vector<uint64_t> after;
  std::vector<Write> writes;
  GpuReplay on_gpus = {};
  /// Set by a survey: the elements that differ are the new ones in another order.
  bool is_shuffled = false;
};

/// The parts of one rank, which it reads and writes a cell of the stream at a time.
class PlacedMemory {
 public:
  using Purpose = GpuReplay::Purpose;

  PlacedMemory(Schema schema, std::vector<HeldBox> parts);

  const Schema& schema() const { return schema_; }
  const std::vector<HeldBox>& parts() const { return parts_; }
  const std::vector<Cell>& cells() const { return cells_; }
  /// A tensor of which it holds a part of a cell, which relative patches cannot be decoded against.
  std::optional<size_t> partly_held() const;

  /// Reads everything, and writes nothing. What `update_source` points to must outlive the result,
  /// and any chain must start with no anchor.
  Staged stage(const UpdateSource& update_source, const Execution& execution,
               Purpose purpose = Purpose::kWrite) const;
  void write(const Staged& staged, const Execution& execution) const;

 private:
  struct Piece {
    size_t part;
    StridedSlice slice;
  };
  class Stager;

  Schema schema_;
  std::vector<HeldBox> parts_;
  std::vector<Cell> cells_;
  std::vector<std::vector<Piece>> pieces_;  ///< Of each cell.
};

}  // namespace weightpulse
