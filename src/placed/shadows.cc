#include "placed/shadows.h"

#include <malloc.h>

#include "base/scope_exit.h"
#include "base/text.h"
#include "group/collectives.h"
#include "tensor/memory_source.h"

namespace weightpulse {
namespace {

std::vector<uint64_t> crcs_of(const ShadowLayers::Layer& layer, const std::vector<uint64_t>& all) {
  std::vector<uint64_t> crcs;
  crcs.reserve(layer.tensors.size());
  for (const size_t t : layer.tensors) crcs.push_back(all[t]);
  return crcs;
}

/// The live memory of each tensor that was built, in the order of `built`.
std::vector<HeldBox> parts_of(const Schema& built, std::vector<Placement> live) {
  std::ranges::sort(live, {}, &Placement::tensor);
  if (!std::ranges::equal(live, built, {}, &Placement::tensor, &TensorInfo::name))
    throw InvalidArgument("a shadow layer needs one placement for each of its tensors");
  std::vector<HeldBox> parts;
  for (Placement& box : live) {
    const TensorInfo& tensor = built[parts.size()];
    box.strides = strides_of(box);
    check_placement(box, tensor);
    if (box.shape != placed_shape(tensor))
      throw InvalidArgument(concat("the placement of ", quote(tensor.name), " has another shape"));
    parts.push_back({parts.size(), 0, std::move(box)});
  }
  return parts;
}

/// Whether `found` shows each part of `known` as it should be. A shadow may gain tensors.
bool agrees(const ShadowLayers::Contents& known, const Schema& schema,
            const std::vector<uint64_t>& found) {
  if (!known.memory) return false;
  for (size_t p = 0; p < known.remainders.size(); ++p) {
    const std::optional<size_t> t = find_tensor(schema, known.memory->schema()[p].name);
    if (!t || found[*t] != known.remainders[p]) return false;
  }
  return true;
}

}  // namespace

Shadow PlacedModel::build(size_t /*layer*/, const Read& /*read*/) {
  throw InvalidArgument("a model that lists layers must build them");
}

ShadowLayers::ShadowLayers(PlacedModel& model, std::vector<Layer> layers, Execution execution)
    : model_(model),
      layers_(std::move(layers)),
      execution_(std::move(execution)),
      contents_(layers_.size()),
      was_intact_(layers_.size()) {}

ShadowLayers::Change ShadowLayers::compare(size_t layer, const PlacedModel::Read& read,
                                           const std::vector<uint64_t>& crcs) {
#ifdef __GLIBC__
  // Small edits outlive the large tensors between them, so glibc would keep all those pages.
  const ScopeExit release_pages([] { ::malloc_trim(0); });
#endif
  Shadow shadow = model_.build(layers_[layer].number, read);
  const MemorySource built(shadow.built);
  const auto memory = std::make_shared<PlacedMemory>(
      built.schema(), parts_of(built.schema(), std::move(shadow.live)));
  Staged edits = memory->stage({.source = &built}, execution_, PlacedMemory::Purpose::kOutlive);
  was_intact_[layer] = agrees(contents_[layer], memory->schema(), edits.before);
  Contents after = {memory, edits.after, crcs_of(layers_[layer], crcs)};
  return {layer, std::move(after), std::move(edits)};
}

std::deque<ShadowLayers::Change> ShadowLayers::stage(const PlacedModel::Read& read,
                                                     const std::vector<uint64_t>& crcs) {
  std::deque<Change> changes;
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    was_intact_[layer] = contents_[layer].crcs == crcs_of(layers_[layer], crcs) && is_intact(layer);
    if (!was_intact_[layer]) changes.push_back(compare(layer, read, crcs));
  }
  return changes;
}

void ShadowLayers::write(const Change& change) {
  change.after.memory->write(change.edits, execution_);
  contents_[change.layer] = change.after;
  was_intact_[change.layer] = true;
}

bool ShadowLayers::is_intact(size_t layer) const {
  const Contents& known = contents_[layer];
  return known.memory && known.memory->stage({}, execution_).before == known.remainders;
}

void ShadowLayers::check() {
  for (size_t layer = 0; layer < layers_.size(); ++layer) was_intact_[layer] = is_intact(layer);
}

TensorCrcs ShadowLayers::vouch(Group& group, size_t count) const {
  TensorCrcs crcs(count);
  std::vector<bool> is_seen(count);
  for (const Bytes& message : exchange_written(group, [&](WireWriter& out) {
         for (size_t layer = 0; layer < layers_.size(); ++layer) {
           const bool is_known = was_intact_[layer];
           for (size_t i = 0; i < layers_[layer].tensors.size(); ++i) {
             out.varint(layers_[layer].tensors[i]);
             out.fixed(is_known);
             if (is_known) out.fixed(contents_[layer].crcs[i]);
           }
         }
       })) {
    for (WireReader in(message); !in.rest().empty();) {
      const size_t t = in.varint();
      const auto crc = in.fixed<bool>() ? std::optional(in.fixed<uint64_t>()) : std::nullopt;
      crcs.at(t) = !is_seen.at(t) || crcs[t] == crc ? crc : std::nullopt;
      is_seen[t] = true;
    }
  }
  return crcs;
}

}  // namespace weightpulse
