#include "placed/tiling.h"

#include <map>
#include <numeric>
#include <set>

#include "base/text.h"
#include "group/collectives.h"
#include "kernels/crc.h"
#include "tensor/dtype.h"
#include "tensor/overlap.h"

namespace weightpulse {
namespace {

/// For each axis of a tensor, where its tiles start, and then its end.
using Cuts = std::vector<Extents>;

size_t number_of(const Schema& schema, const std::string& name) {
  const std::optional<size_t> t = find_tensor(schema, name);
  if (!t) throw SchemaMismatch(concat("the stream has no tensor ", quote(name)));
  return *t;
}

uint64_t product_of(const Extents& sizes) {
  return std::reduce(sizes.begin(), sizes.end(), uint64_t{1}, std::multiplies());
}

void check_box(const Placement& box, const TensorInfo& tensor) {
  const Extents shape = placed_shape(tensor);
  if (box.offset.size() != box.shape.size() || box.strides.size() != box.shape.size())
    throw InvalidArgument(concat("a placement of tensor ", quote(tensor.name),
                                 " needs an offset and a stride for each axis of its shape"));
  bool fits = box.shape.size() == shape.size();
  for (size_t axis = 0; fits && axis < shape.size(); ++axis)
    fits = box.shape[axis] <= shape[axis] && box.offset[axis] <= shape[axis] - box.shape[axis];
  if (!fits)
    throw SchemaMismatch(concat("a placement reaches beyond tensor ", quote(tensor.name),
                                ", which is ", describe(tensor), " in the stream"));
  if (product_of(box.shape) == 0) return;
  bool repeats = box.data == nullptr;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    repeats = repeats || (box.shape[axis] > 1 && box.strides[axis] == 0);
  if (repeats)
    throw InvalidArgument(
        concat("a placement of tensor ", quote(tensor.name), " lacks memory for its elements"));
}

/// Marks boxes that repeat another's memory, and refuses any that overlap otherwise.
std::vector<std::pair<size_t, size_t>> find_twins(std::vector<HeldBox>& boxes,
                                                  const Schema& schema) {
  const auto key_of = [&](const HeldBox& part) {
    return std::tuple(part.box.device.get(), part.box.data, std::cref(part.box.shape).get(),
                      std::cref(part.box.strides).get(), schema[part.tensor].dtype);
  };
  std::ranges::stable_sort(boxes, {}, key_of);
  std::vector<std::pair<size_t, size_t>> twins;
  std::vector<Footprint> footprints;
  std::vector<const HeldBox*> owners;
  for (size_t i = 0; i < boxes.size(); ++i) {
    HeldBox& part = boxes[i];
    if (i > 0 && key_of(boxes[i - 1]) == key_of(part) &&
        boxes[i - 1].box.offset == part.box.offset) {
      part.is_twin = true;
      twins.emplace_back(boxes[i - 1].tensor, part.tensor);
      continue;
    }
    footprints.push_back(Footprint::of(part.box.device.get(),
                                       reinterpret_cast<uintptr_t>(part.box.data), part.box.shape,
                                       part.box.strides, element_bytes(schema[part.tensor].dtype)));
    owners.push_back(&part);
  }
  if (const auto found = find_overlap(footprints)) {
    throw InvalidArgument(concat("placements of tensors ", quote(owners[found->first]->box.tensor),
                                 " and ", quote(owners[found->second]->box.tensor),
                                 " overlap in memory"));
  }
  return twins;
}

/// Shows each tile of a box, with its number, as a box of its own.
void for_each_tile(const Placement& box, const Cuts& cuts, unsigned width,
                   const std::function<void(uint64_t, const Placement&)>& visit, size_t axis = 0,
                   uint64_t number = 0) {
  if (axis == cuts.size()) {
    visit(number, box);
    return;
  }
  const Extents& edges = cuts[axis];
  Placement tile = box;
  for (size_t i = std::ranges::lower_bound(edges, box.offset[axis]) - edges.begin();
       edges[i] < box.offset[axis] + box.shape[axis]; ++i) {
    tile.offset[axis] = edges[i];
    tile.shape[axis] = edges[i + 1] - edges[i];
    if (box.data != nullptr)
      tile.data = box.data + (edges[i] - box.offset[axis]) * box.strides[axis] * width;
    for_each_tile(tile, cuts, width, visit, axis + 1, number * edges.size() + i);
  }
}

Cuts cuts_of(const Extents& shape, const std::vector<Placement>& boxes) {
  Cuts cuts;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::set<uint64_t> edges = {0, shape[axis]};
    for (const Placement& box : boxes)
      edges.insert({box.offset[axis], box.offset[axis] + box.shape[axis]});
    cuts.emplace_back(edges.begin(), edges.end());
  }
  return cuts;
}

bool covers(const std::vector<Placement>& boxes, const Cuts& cuts) {
  std::set<uint64_t> tiles;
  for (const Placement& box : boxes)
    for_each_tile(box, cuts, 0, [&](uint64_t tile, const Placement&) { tiles.insert(tile); });
  uint64_t all = 1;
  for (const Extents& edges : cuts) all *= edges.size() - 1;
  return tiles.size() == all;
}

/// Raises `uses` to those of all ranks, and returns where their boxes lie in each tensor.
std::vector<std::vector<Placement>> exchange_boxes(Group& group, const Schema& schema,
                                                   const std::vector<HeldBox>& own,
                                                   std::vector<TensorUse>& uses) {
  std::vector<std::vector<Placement>> boxes(schema.size());
  for (const Bytes& message : exchange_written(group, [&](WireWriter& out) {
         for (const TensorUse use : uses) out.fixed(use);
         for (const HeldBox& part : own) {
           out.varint(part.tensor);
           for (const uint64_t start : part.box.offset) out.varint(start);
           for (const uint64_t size : part.box.shape) out.varint(size);
         }
       })) {
    WireReader in(message);
    for (TensorUse& use : uses) use = std::max(use, in.fixed<TensorUse>());
    while (!in.rest().empty()) {
      const size_t t = in.varint();
      Placement& box = boxes.at(t).emplace_back();
      for (Extents* numbers : {&box.offset, &box.shape}) {
        numbers->resize(schema[t].shape.size());
        for (uint64_t& number : *numbers) number = in.varint();
      }
    }
  }
  return boxes;
}

}  // namespace

Tiling make_tiling(Group& group, const Schema& schema, Placements own) {
  if (!own.needs_proof && !(own.transformed.empty() && own.rearranged.empty()))
    throw InvalidArgument("only placements that need proof may leave tensors to a loader");
  Tiling tiling;
  tiling.uses.resize(schema.size());
  const auto note = [&](const std::string& name, TensorUse use) {
    const size_t t = number_of(schema, name);
    tiling.uses[t] = std::max(tiling.uses[t], use);
    return t;
  };
  for (const std::string& name : own.unused) note(name, TensorUse::kUnused);
  for (const std::string& name : own.transformed) note(name, TensorUse::kTransformed);
  for (const std::string& name : own.rearranged) note(name, TensorUse::kRearranged);
  std::vector<HeldBox> boxes;
  for (Placement& box : own.boxes) {
    const size_t t = note(box.tensor, TensorUse::kPlaced);
    if (box.strides.empty()) box.strides = row_major(box.shape);
    check_box(box, schema[t]);
    if (product_of(box.shape) != 0) boxes.push_back({t, 0, std::move(box)});
  }
  for (const TensorUse use : tiling.uses) tiling.is_used_here.push_back(use > TensorUse::kUnused);
  tiling.twins = find_twins(boxes, schema);

  const auto all_boxes = exchange_boxes(group, schema, boxes, tiling.uses);
  std::vector<Cuts> cuts(schema.size());
  for (size_t t = 0; t < schema.size(); ++t) {
    if (!all_boxes[t].empty()) cuts[t] = cuts_of(placed_shape(schema[t]), all_boxes[t]);
    tiling.is_covered.push_back(schema[t].bytes() == 0 || covers(all_boxes[t], cuts[t]));
  }
  for (const HeldBox& whole : boxes) {
    for_each_tile(whole.box, cuts[whole.tensor], element_bytes(schema[whole.tensor].dtype),
                  [&](uint64_t tile, const Placement& box) {
                    tiling.parts.push_back({whole.tensor, tile, box, whole.is_twin});
                  });
  }
  return tiling;
}

std::optional<TensorCrcs> combine_remainders(Group& group, const PlacedMemory& memory,
                                             const std::vector<uint64_t>* remainders) {
  const Schema& schema = memory.schema();
  std::vector<std::tuple<size_t, uint64_t, uint64_t>> tiles;
  for (const Bytes& message : exchange_written(group, [&](WireWriter& out) {
         if (remainders == nullptr) return;
         out.varint(remainders->size());
         for (size_t p = 0; p < remainders->size(); ++p) {
           out.varint(memory.parts()[p].tensor);
           out.varint(memory.parts()[p].tile);
           out.fixed((*remainders)[p]);
         }
       })) {
    if (message.empty()) return std::nullopt;
    WireReader in(message);
    for (uint64_t count = in.varint(); count > 0; --count)
      tiles.push_back({in.varint(), in.varint(), in.fixed<uint64_t>()});
  }
  std::ranges::sort(tiles);
  tiles.erase(std::ranges::unique(tiles).begin(), tiles.end());

  TensorCrcs crcs(schema.size());
  std::vector<size_t> disputed;
  for (size_t i = 0; i < tiles.size(); ++i) {
    const auto [t, tile, remainder] = tiles[i];
    crcs.at(t) = crcs.at(t).value_or(0) ^ remainder;
    if (i > 0 && std::get<0>(tiles[i - 1]) == t && std::get<1>(tiles[i - 1]) == tile)
      disputed.push_back(t);
  }
  for (const size_t t : disputed) crcs[t].reset();
  for (size_t t = 0; t < schema.size(); ++t) {
    std::optional<uint64_t>& crc = crcs[t];
    if (crc || schema[t].bytes() == 0) crc = crc::finish(crc.value_or(0), schema[t].bytes());
  }
  return crcs;
}

}  // namespace weightpulse
