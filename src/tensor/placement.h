#pragma once

#include <weightpulse/weights.h>

#include <functional>
#include <optional>

#include "base/wire.h"

namespace weightpulse {

using Extents = std::vector<uint64_t>;

uint64_t product_of(const Extents& sizes);
/// The strides of contiguous memory of this shape, in elements.
Extents row_major(const Extents& shape);

/// The tensor's shape as placements count it. Throws InvalidArgument if a row ends inside a byte.
Extents placed_shape(const TensorInfo& tensor);
/// The shape that `box` is cut from: its `tensor_shape`, or else the tensor's placed shape.
Extents outer_shape(const Placement& box, const TensorInfo& tensor);
/// The box's strides, or row-major strides if the box has none.
Extents strides_of(const Placement& box);

/// Throws InvalidArgument if `box` is malformed, and SchemaMismatch if it leaves the tensor.
void check_placement(const Placement& box, const TensorInfo& tensor);

/// Serialise where a box lies in its tensor, for other ranks. The box's memory is left out.
void write_box(const Placement& box, WireWriter& out);
Placement read_box(WireReader& in);

/// Cuts a tensor along the edges of all its boxes, so that every box consists of whole tiles.
class Tiles {
 public:
  /// The boxes must have passed `check_placement`. Throws InvalidArgument unless all of them are
  /// cut from the same shape.
  Tiles(const TensorInfo& tensor, std::span<const Placement> boxes);

  /// How many elements lie in no box.
  uint64_t missing() const { return missing_; }
  /// The index of an element that lies in several boxes, if there is one.
  const std::optional<Extents>& overlap() const { return overlap_; }

  /// Calls `visit` with the number of each tile of one of the boxes, and the tile as a placement.
  void for_each(const Placement& box,
                const std::function<void(uint64_t, const Placement&)>& visit) const;

 private:
  void visit_from(size_t axis, uint64_t number, const Placement& box,
                  const std::function<void(uint64_t, const Placement&)>& visit) const;

  unsigned element_bytes_;
  std::vector<Extents> edges_;  ///< For each axis: where its tiles start, and then its end.
  uint64_t missing_ = 0;
  std::optional<Extents> overlap_;
};

/// Throws InvalidArgument unless the boxes hold each element of the tensor exactly once. `what`
/// names the boxes in the message, such as "shards".
void check_cover(const TensorInfo& tensor, std::span<const Placement> boxes, std::string_view what);

}  // namespace weightpulse
