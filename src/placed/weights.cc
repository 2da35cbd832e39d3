#include "placed/weights.h"

#include "base/text.h"
#include "group/collectives.h"
#include "tensor/ranges.h"

namespace weightpulse {

void PlacedModel::load(const std::vector<std::string>& /*names*/, const Read& /*read*/,
                       bool /*is_complete*/) {
  throw InvalidArgument("a model whose placements need proof must have a loader");
}

PlacedWeights::PlacedWeights(Group& group, const Schema& schema, PlacedModel& model,
                             Findings& findings, const CheckpointFiles* started_from,
                             bool has_host_copy, Execution execution)
    : group_(group),
      findings_(findings),
      started_from_(started_from),
      execution_(std::move(execution)) {
  Placements own = model.place(schema, started_from != nullptr ? started_from->schema() : Schema());
  has_loader_ = own.needs_proof;
  is_proved_.assign(schema.size(), !has_loader_);
  const bool was_updated = own.was_updated;
  agree(group, "kind of placements", [&](WireWriter& out) { out.fixed(has_loader_); });
  if (on_any_rank(group, started_from == nullptr)) started_from_ = nullptr;
  for (const Bytes& message : exchange_written(group, [&](WireWriter& out) {
         for (const std::string& name : own.frozen) out.sized(as_bytes(name));
       })) {
    for (WireReader in(message); !in.rest().empty();) frozen_.emplace(as_text(in.sized()));
  }
  Tiling tiling = make_tiling(group, schema, std::move(own));
  settle_uses(schema, tiling);
  std::erase_if(tiling.parts,
                [&](const HeldBox& part) { return uses_[part.tensor] != TensorUse::kPlaced; });
  if (!has_host_copy) add_copies(schema, tiling.parts);
  memory_ = std::make_unique<PlacedMemory>(schema, std::move(tiling.parts));
  std::vector<ShadowLayers::Layer> layers;
  for (size_t number = 0; number < tiling.layers.size(); ++number) {
    const std::vector<size_t>& tensors = tiling.layers[number];
    if (!tensors.empty() && uses_[tensors.front()] == TensorUse::kShadowed)
      layers.push_back({number, tensors});
  }
  shadows_ = std::make_unique<ShadowLayers>(model, std::move(layers), execution_);
  if (!has_loader_ || started_from_ == nullptr) return;
  survey();
  survey_shadows(was_updated);
}

std::optional<size_t> PlacedWeights::find_at_start(const TensorInfo& tensor) const {
  if (started_from_ == nullptr) return std::nullopt;
  const std::optional<size_t> t = find_tensor(started_from_->schema(), tensor.name);
  return t && started_from_->schema()[*t] == tensor ? t : std::nullopt;
}

void PlacedWeights::settle_uses(const Schema& schema, const Tiling& tiling) {
  uses_ = tiling.uses;
  is_used_here_ = tiling.is_used_here;
  tied_ = tiling.tied;
  for (size_t t = 0; t < schema.size(); ++t) {
    const TensorInfo& tensor = schema[t];
    if (uses_[t] == TensorUse::kUnknown)
      throw SchemaMismatch(concat("the stream has tensor ", quote(tensor.name),
                                  ", which no rank places or lists as unused"));
    if (uses_[t] == TensorUse::kPlaced && !tiling.is_covered[t]) {
      // A loader may rightly take part of a tensor, if the first checkpoint had the same shape.
      if (!has_loader_ || !find_at_start(tensor))
        throw SchemaMismatch(concat("the model holds only a part of tensor ", quote(tensor.name),
                                    ", which is ", describe(tensor), " in the stream"));
      uses_[t] = TensorUse::kShadowed;
    }
    if (const auto found = findings_.least_uses.find(tensor.name);
        found != findings_.least_uses.end())
      uses_[t] = std::max(uses_[t], found->second);
  }
  even_out_layers(tiling);
}

void PlacedWeights::even_out_layers(const Tiling& tiling) {
  std::vector<TensorUse> before;
  while (before != uses_) {
    before = uses_;
    std::vector<bool> is_in_layer(uses_.size());
    for (const std::vector<size_t>& layer : tiling.layers) {
      TensorUse most = TensorUse::kPlaced;
      for (const size_t t : layer) most = std::max(most, uses_[t]);
      for (const size_t t : layer) {
        uses_[t] = most;
        is_in_layer[t] = true;
      }
    }
    for (size_t t = 0; t < uses_.size(); ++t) {
      if (uses_[t] != TensorUse::kShadowed || !is_used_here_[t] || is_in_layer[t]) continue;
      uses_[t] = tiling.is_covered[t] ? TensorUse::kRearranged : TensorUse::kTransformed;
    }
    for (const Bytes& message : exchange_written(group_, [&](WireWriter& out) {
           for (const TensorUse use : uses_) out.fixed(use);
         })) {
      WireReader in(message);
      for (TensorUse& use : uses_) use = std::max(use, in.fixed<TensorUse>());
    }
  }
}

void PlacedWeights::add_copies(const Schema& schema, std::vector<HeldBox>& parts) {
  uint64_t bytes = 0;
  for (size_t t = 0; t < schema.size(); ++t) bytes += is_rebuilt(t) ? schema[t].bytes() : 0;
  // Every rank keeps its own copies, so past this size one copy for the host is better.
  has_copies_ = bytes <= (1 << 20) + untied_bytes(schema, no_ties(schema.size())) / 32;
  for (size_t t = 0; has_copies_ && t < schema.size(); ++t) {
    if (!is_rebuilt(t) || !is_used_here_[t]) continue;
    Bytes& copy = copies_[schema[t].name] = Bytes(schema[t].bytes());
    if (const std::optional<size_t> first = find_at_start(schema[t]))
      started_from_->read(*first, 0, copy);
    const Extents shape = placed_shape(schema[t]);
    parts.push_back(
        {t, 0, {schema[t].name, Extents(shape.size()), shape, copy.data(), row_major(shape)}});
  }
}

/// Proves placements against the first checkpoint, which the model's own loader loaded completely.
void PlacedWeights::survey() {
  const Staged staged =
      memory_->stage({.source = started_from_}, execution_, PlacedMemory::Purpose::kSurvey);
  const TensorCrcs held = held_before(staged);
  const TensorCrcs first =
      combine_remainders(group_, *memory_, &staged.after).value_or(TensorCrcs());
  const bool is_shuffled = on_any_rank(group_, staged.is_shuffled);
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (uses_[t] != TensorUse::kPlaced || !find_at_start(schema()[t])) continue;
    is_proved_[t] = held[t] && held[t] == first[t];
    if (!is_proved_[t] && is_shuffled) findings_.shuffled.insert(schema()[t].name);
  }
}

/// Proves each shadow layer by building it from the first checkpoint.
void PlacedWeights::survey_shadows(bool was_updated) {
  std::vector<uint64_t> crcs(uses_.size());
  const auto read = [&](const std::string& name) {
    const size_t t = find_tensor(schema(), name).value_or(uses_.size());
    const std::optional<size_t> first =
        t < uses_.size() ? find_at_start(schema()[t]) : std::nullopt;
    if (!first) throw NotFound(concat("the first checkpoint has no tensor ", quote(name)));
    TensorChanges tensor = {schema()[t], true, {}, Bytes(schema()[t].bytes())};
    crcs[t] =
        scan_crcs(RangeSource(*started_from_, {whole_tensor(started_from_->schema(), *first)}),
                  execution_, "verifying",
                  [&](const Cell& cell, ByteView bytes) {
                    std::ranges::copy(bytes, &tensor.values[cell.offset]);
                  })
            .front();
    return tensor;
  };
  std::optional<size_t> unequal;
  for (size_t layer = 0; layer < shadows_->layers().size(); ++layer) {
    const std::vector<size_t>& tensors = shadows_->layers()[layer].tensors;
    if (!std::ranges::all_of(tensors, [&](size_t t) { return !!find_at_start(schema()[t]); }))
      continue;
    const ShadowLayers::Change change = shadows_->compare(layer, read, crcs);
    if (change.edits.writes.empty()) {
      shadows_->write(change);
    } else if (!unequal) {
      unequal = tensors.front();
    }
  }
  // Unless the placements show that the model holds that checkpoint, a difference proves nothing.
  const bool is_at_start =
      !was_updated && is_proved() && std::ranges::count(uses_, TensorUse::kPlaced) != 0;
  if (!unequal || !is_at_start) return;
  throw UnsupportedFormat(concat(
      "the layer of tensor ", quote(schema()[*unequal].name),
      " differs from what the model's own code builds from the checkpoint that it started from, so "
      "it was altered or cannot be built again; restart the model from a synced folder"));
}

const TensorInfo* PlacedWeights::first_needed_whole() const {
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (uses_[t] > TensorUse::kPlaced && !has_boxes(t)) return &schema()[t];
  }
  return nullptr;
}

const TensorInfo* PlacedWeights::first_rearranged() const {
  const auto found = std::ranges::find(uses_, TensorUse::kRearranged);
  return found != uses_.end() ? &schema()[found - uses_.begin()] : nullptr;
}

bool PlacedWeights::is_proved() const {
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (uses_[t] == TensorUse::kRearranged || (uses_[t] == TensorUse::kPlaced && !is_proved_[t]))
      return false;
  }
  return true;
}

void PlacedWeights::accept(const TensorCrcs& measured, const std::vector<uint64_t>* crcs) {
  for (size_t t = 0; t < uses_.size(); ++t) {
    if ((crcs == nullptr || measured[t] == (*crcs)[t]) &&
        !findings_.shuffled.contains(schema()[t].name))
      is_proved_[t] = true;
  }
}

TensorCrcs PlacedWeights::measure() {
  shadows_->check();
  return held_before(memory_->stage({}, execution_));
}

bool PlacedWeights::leads_to(const Staged* staged, const std::vector<uint64_t>& crcs) const {
  const std::optional<TensorCrcs> after =
      combine_remainders(group_, *memory_, staged != nullptr ? &staged->after : nullptr);
  return after &&
         std::ranges::none_of(differing(*after, crcs), [&](size_t t) { return has_boxes(t); });
}

TensorCrcs PlacedWeights::held_before(const Staged& staged) const {
  TensorCrcs crcs = combine_remainders(group_, *memory_, &staged.before).value_or(TensorCrcs());
  if (std::ranges::count(uses_, TensorUse::kShadowed) == 0) return crcs;
  const TensorCrcs built_from = shadows_->vouch(group_, uses_.size());
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (uses_[t] != TensorUse::kShadowed) continue;
    crcs[t] = !has_copies_ || crcs[t] == built_from[t] ? built_from[t] : std::nullopt;
  }
  return crcs;
}

std::vector<size_t> PlacedWeights::differing(const TensorCrcs& found,
                                             const std::vector<uint64_t>& crcs) const {
  std::vector<size_t> tensors;
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (is_held(t) && found[t] != crcs[t]) tensors.push_back(t);
  }
  return tensors;
}

std::string PlacedWeights::describe_differing(const std::vector<size_t>& tensors) const {
  if (tensors.empty()) return "";
  return concat(
      "tensor ", quote(schema()[tensors.front()].name),
      tensors.size() > 1 ? concat(" and ", tensors.size() - 1, " more differ") : " differs");
}

std::vector<uint64_t> PlacedWeights::fill_in(const TensorCrcs& measured,
                                             const std::vector<uint64_t>* crcs) const {
  std::vector<uint64_t> all;
  for (size_t t = 0; t < uses_.size(); ++t) {
    std::optional<uint64_t> crc = measured[t];
    if (!is_held(t) && crcs != nullptr) {
      crc = (*crcs)[t];
    } else if (const std::optional<size_t> first = find_at_start(schema()[t]);
               first && !is_held(t)) {
      crc = scan_crcs(RangeSource(*started_from_, {whole_tensor(started_from_->schema(), *first)}),
                      execution_)
                .front();
    }
    if (!crc) return {};
    all.push_back(*crc);
  }
  return all;
}

void PlacedWeights::check_ties(const std::vector<uint64_t>& crcs) const {
  for (const auto& [a, b] : tied_) {
    if (crcs[a] == crcs[b]) continue;
    throw SchemaMismatch(
        concat("tensors ", quote(schema()[a].name), " and ", quote(schema()[b].name),
               " share memory here, but the stream gives them different contents; untie them"));
  }
}

bool PlacedWeights::judge_load(const TensorCrcs& before, const std::vector<uint64_t>& crcs) {
  const TensorCrcs after = measure();
  bool is_settled = true;
  for (size_t t = 0; t < uses_.size(); ++t) {
    const std::string& name = schema()[t].name;
    if (uses_[t] == TensorUse::kShadowed && after[t] != crcs[t]) {
      // The model works on this layer again at the end of each update.
      findings_.least_uses[name] = TensorUse::kTransformed;
      is_settled = false;
    }
    if (uses_[t] != TensorUse::kPlaced) continue;
    if (after[t] == crcs[t] && findings_.shuffled.contains(name)) {
      throw UnsupportedFormat(
          concat("the model rearranged tensor ", quote(name),
                 " at its start, but not when it was reloaded, so its kernels would misread it; "
                 "restart it from a synced folder"));
    }
    if (after[t] != crcs[t] && is_proved_[t] && after[t] == before[t])
      throw BaseMismatch(concat("the model's loader left tensor ", quote(name), " as it was"));
    is_proved_[t] = after[t] == crcs[t];
    if (is_proved_[t]) continue;
    findings_.least_uses[name] = TensorUse::kShadowed;
    is_settled = false;
  }
  return is_settled;
}

std::vector<std::string> PlacedWeights::names_to_load(bool (*is_wanted)(TensorUse)) const {
  std::vector<std::string> names;
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (is_wanted != nullptr && !is_wanted(uses_[t])) continue;
    if (is_used_here_[t] || uses_[t] == TensorUse::kUnused) names.push_back(schema()[t].name);
  }
  std::ranges::sort(names, natural_less);
  return names;
}

Proof PlacedWeights::proof() const {
  Proof proof;
  proof.frozen.assign(frozen_.begin(), frozen_.end());
  for (size_t t = 0; t < uses_.size(); ++t) {
    (uses_[t] == TensorUse::kUnused     ? proof.unused
     : uses_[t] <= TensorUse::kShadowed ? proof.proved
                                        : proof.reloaded)
        .push_back(schema()[t].name);
  }
  return proof;
}

}  // namespace weightpulse
