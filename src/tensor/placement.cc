#include "tensor/placement.h"

#include <numeric>
#include <set>

#include "base/text.h"
#include "tensor/dtype.h"
#include "tensor/schema.h"

namespace weightpulse {
namespace {

std::string bracketed(const Extents& numbers) {
  std::string text;
  for (const uint64_t number : numbers) text += concat(text.empty() ? "" : ", ", number);
  return "[" + text + "]";
}

}  // namespace

uint64_t product_of(const Extents& sizes) {
  return std::reduce(sizes.begin(), sizes.end(), uint64_t{1}, std::multiplies());
}

Extents row_major(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

Extents placed_shape(const TensorInfo& tensor) {
  Extents shape = tensor.shape;
  if (const unsigned bits = traits(tensor.dtype).bits; bits < 8) {
    if (shape.empty() || shape.back() * bits % 8 != 0)
      throw InvalidArgument(
          concat("the rows of tensor ", quote(tensor.name), " end inside a byte"));
    shape.back() = shape.back() * bits / 8;
  }
  return shape;
}

Extents outer_shape(const Placement& box, const TensorInfo& tensor) {
  return box.tensor_shape.empty() ? placed_shape(tensor) : box.tensor_shape;
}

Extents strides_of(const Placement& box) {
  return box.strides.empty() ? row_major(box.shape) : box.strides;
}

void check_placement(const Placement& box, const TensorInfo& tensor) {
  const auto subject = [&] { return concat("a placement of tensor ", quote(tensor.name)); };
  if (box.offset.size() != box.shape.size() || strides_of(box).size() != box.shape.size())
    throw InvalidArgument(subject() + " needs an offset and a stride for each axis of its shape");
  const Extents shape = outer_shape(box, tensor);
  bool fits =
      box.shape.size() == shape.size() && TensorInfo{tensor.name, DType::kU8, shape}.elements() ==
                                              tensor.bytes() / element_bytes(tensor.dtype);
  for (size_t axis = 0; fits && axis < shape.size(); ++axis)
    fits = box.shape[axis] <= shape[axis] && box.offset[axis] <= shape[axis] - box.shape[axis];
  if (!fits)
    throw SchemaMismatch(concat("a placement reaches beyond tensor ", quote(tensor.name),
                                ", which is ", describe(tensor), " in the stream"));
  if (box.data == nullptr && product_of(box.shape) != 0)
    throw InvalidArgument(subject() + " lacks memory for its elements");
}

void write_box(const Placement& box, WireWriter& out) {
  for (const Extents* numbers : {&box.offset, &box.shape, &box.tensor_shape}) {
    out.varint(numbers->size());
    for (const uint64_t number : *numbers) out.varint(number);
  }
}

Placement read_box(WireReader& in) {
  Placement box;
  for (Extents* numbers : {&box.offset, &box.shape, &box.tensor_shape}) {
    for (uint64_t count = in.varint(); count > 0; --count) numbers->push_back(in.varint());
  }
  return box;
}

Tiles::Tiles(const TensorInfo& tensor, std::span<const Placement> boxes)
    : element_bytes_(element_bytes(tensor.dtype)), missing_(tensor.bytes() / element_bytes_) {
  if (boxes.empty()) return;
  const Extents shape = outer_shape(boxes.front(), tensor);
  for (const uint64_t size : shape) edges_.push_back({0, size});
  for (const Placement& box : boxes) {
    if (outer_shape(box, tensor) != shape)
      throw InvalidArgument(
          concat("the placements of tensor ", quote(tensor.name), " differ in tensor_shape"));
    for (size_t axis = 0; axis < shape.size(); ++axis)
      edges_[axis].insert(edges_[axis].end(),
                          {box.offset[axis], box.offset[axis] + box.shape[axis]});
  }
  for (Extents& edges : edges_) {
    std::ranges::sort(edges);
    edges.erase(std::ranges::unique(edges).begin(), edges.end());
  }
  std::set<uint64_t> held;
  for (const Placement& box : boxes) {
    for_each({{}, box.offset, box.shape}, [&](uint64_t number, const Placement& tile) {
      if (held.insert(number).second) {
        missing_ -= product_of(tile.shape);
      } else if (!overlap_) {
        overlap_ = tile.offset;
      }
    });
  }
}

void Tiles::for_each(const Placement& box,
                     const std::function<void(uint64_t, const Placement&)>& visit) const {
  Placement strided = box;
  strided.strides = strides_of(box);
  visit_from(0, 0, strided, visit);
}

void Tiles::visit_from(size_t axis, uint64_t number, const Placement& box,
                       const std::function<void(uint64_t, const Placement&)>& visit) const {
  if (axis == edges_.size()) {
    visit(number, box);
    return;
  }
  const Extents& edges = edges_[axis];
  Placement tile = box;
  for (size_t i = std::ranges::lower_bound(edges, box.offset[axis]) - edges.begin();
       edges[i] < box.offset[axis] + box.shape[axis]; ++i) {
    tile.offset[axis] = edges[i];
    tile.shape[axis] = edges[i + 1] - edges[i];
    if (box.data != nullptr)
      tile.data = box.data + (edges[i] - box.offset[axis]) * box.strides[axis] * element_bytes_;
    visit_from(axis + 1, number * edges.size() + i, tile, visit);
  }
}

void check_cover(const TensorInfo& tensor, std::span<const Placement> boxes,
                 std::string_view what) {
  // Most tensors are one whole box, and a model may have 100,000 tensors.
  if (boxes.size() == 1 &&
      product_of(boxes[0].shape) * element_bytes(tensor.dtype) == tensor.bytes())
    return;
  const Tiles tiles(tensor, boxes);
  const std::string subject = concat("the ", what, " of tensor ", quote(tensor.name));
  if (const std::optional<Extents>& overlap = tiles.overlap())
    throw InvalidArgument(concat(subject, " overlap at ", bracketed(*overlap)));
  if (tiles.missing() != 0)
    throw InvalidArgument(
        concat(subject, " leave a gap: none holds ", tiles.missing(), " of its elements"));
}

}  // namespace weightpulse
