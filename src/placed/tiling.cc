#include "placed/tiling.h"

#include "base/text.h"
#include "group/replicas.h"
#include "kernels/crc.h"
#include "tensor/dtype.h"
#include "tensor/overlap.h"

namespace weightpulse {
namespace {

size_t number_of(const Schema& schema, const std::string& name) {
  const std::optional<size_t> t = find_tensor(schema, name);
  if (!t) throw SchemaMismatch(concat("the stream has no tensor ", quote(name)));
  return *t;
}

/// Marks boxes that repeat another box's memory, and returns the pairs of tied tensors. Throws for
/// boxes that overlap in any other way.
std::vector<std::pair<size_t, size_t>> find_tied(std::vector<HeldBox>& boxes,
                                                 const Schema& schema) {
  const auto key_of = [&](const HeldBox& part) {
    return std::tuple(part.box.device.get(), part.box.data, std::cref(part.box.shape).get(),
                      std::cref(part.box.strides).get(), schema[part.tensor].dtype);
  };
  std::ranges::stable_sort(boxes, {}, key_of);
  std::vector<std::pair<size_t, size_t>> tied;
  std::vector<Footprint> footprints;
  std::vector<const HeldBox*> owners;
  for (size_t i = 0; i < boxes.size(); ++i) {
    HeldBox& part = boxes[i];
    if (i > 0 && key_of(boxes[i - 1]) == key_of(part) &&
        boxes[i - 1].box.offset == part.box.offset &&
        boxes[i - 1].box.tensor_shape == part.box.tensor_shape) {
      part.is_tied = true;
      tied.emplace_back(boxes[i - 1].tensor, part.tensor);
      continue;
    }
    footprints.push_back(
        Footprint::of(part.box.device.get(), part.box, element_bytes(schema[part.tensor].dtype)));
    owners.push_back(&part);
  }
  if (const auto found = find_overlap(footprints)) {
    throw InvalidArgument(concat("placements of tensors ", quote(owners[found->first]->box.tensor),
                                 " and ", quote(owners[found->second]->box.tensor),
                                 " overlap in memory"));
  }
  return tied;
}

/// Raises each of `uses` to its maximum over all ranks, and returns all ranks' boxes, by tensor.
std::vector<std::vector<Placement>> exchange_boxes(Group& group, const Schema& schema,
                                                   const std::vector<HeldBox>& own,
                                                   std::vector<TensorUse>& uses) {
  std::vector<std::vector<Placement>> boxes(schema.size());
  for (const Bytes& message : exchange_written(group, [&](WireWriter& out) {
         for (const TensorUse use : uses) out.fixed(use);
         for (const HeldBox& part : own) {
           out.varint(part.tensor);
           write_box(part.box, out);
         }
       })) {
    WireReader in(message);
    for (TensorUse& use : uses) use = std::max(use, in.fixed<TensorUse>());
    while (!in.rest().empty()) {
      const size_t t = in.varint();
      boxes.at(t).push_back(read_box(in));
    }
  }
  return boxes;
}

}  // namespace

Tiling make_tiling(Group& group, const Schema& schema, Placements own) {
  if (!own.needs_proof &&
      !(own.transformed.empty() && own.rearranged.empty() && own.layers.empty()))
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
    box.strides = strides_of(box);
    check_placement(box, schema[t]);
    if (product_of(box.shape) != 0) boxes.push_back({t, 0, std::move(box)});
  }
  for (const std::vector<std::string>& names : own.layers) {
    std::vector<size_t>& layer = tiling.layers.emplace_back();
    for (const std::string& name : names) {
      const size_t t = layer.emplace_back(number_of(schema, name));
      if (tiling.uses[t] != TensorUse::kPlaced) note(name, TensorUse::kShadowed);
    }
  }
  for (const TensorUse use : tiling.uses) tiling.is_used_here.push_back(use > TensorUse::kUnused);
  tiling.tied = find_tied(boxes, schema);

  const auto all_boxes = exchange_boxes(group, schema, boxes, tiling.uses);
  std::vector<Tiles> tiles;
  for (size_t t = 0; t < schema.size(); ++t)
    tiling.is_covered.push_back(tiles.emplace_back(schema[t], all_boxes[t]).missing() == 0);
  for (const HeldBox& whole : boxes) {
    tiles[whole.tensor].for_each(whole.box, [&](uint64_t tile, const Placement& box) {
      tiling.parts.push_back({whole.tensor, tile, box, whole.is_tied});
    });
  }
  return tiling;
}

std::optional<TensorCrcs> combine_remainders(Group& group, const PlacedMemory& memory,
                                             const std::vector<uint64_t>* remainders) {
  const Schema& schema = memory.schema();
  std::optional<std::vector<PieceChecksum>> own;
  if (remainders != nullptr) {
    own.emplace();
    for (size_t p = 0; p < remainders->size(); ++p)
      own->push_back({memory.parts()[p].tensor, memory.parts()[p].tile, (*remainders)[p]});
  }
  const std::optional<PooledChecksums> pooled = pool_checksums(group, own);
  if (!pooled) return std::nullopt;

  TensorCrcs crcs(schema.size());
  for (const auto& [t, tile, remainder] : pooled->pieces)
    crcs.at(t) = crcs.at(t).value_or(0) ^ remainder;
  for (const auto& difference : pooled->differences) crcs[difference.tensor].reset();
  for (size_t t = 0; t < schema.size(); ++t) {
    std::optional<uint64_t>& crc = crcs[t];
    if (crc || schema[t].bytes() == 0) crc = crc::finish(crc.value_or(0), schema[t].bytes());
  }
  return crcs;
}

}  // namespace weightpulse
