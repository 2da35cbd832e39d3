#include "placed/weights.h"

#include "base/text.h"
#include "group/collectives.h"
#include "tensor/ranges.h"

namespace weightpulse {

void PlacedModel::load(const std::vector<std::string>& /*names*/, const Read& /*read*/,
                       bool /*is_complete*/) {
  throw InvalidArgument("a model whose placements need proof must have a loader");
}

PlacedWeights::PlacedWeights(Group& group, const Schema& schema, Placements own, Findings& findings,
                             const CheckpointFiles* started_from, Execution execution)
    : group_(group),
      findings_(findings),
      started_from_(started_from),
      execution_(std::move(execution)),
      has_loader_(own.needs_proof),
      is_proved_(schema.size(), !has_loader_) {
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
  add_copies(schema, tiling.parts);
  memory_ = std::make_unique<PlacedMemory>(schema, std::move(tiling.parts));
  if (has_loader_ && started_from_ != nullptr) survey();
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
  uint64_t copied = 0;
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
      uses_[t] = TensorUse::kTransformed;
    }
    if (findings_.rearranged.contains(tensor.name)) uses_[t] = TensorUse::kRearranged;
    if (uses_[t] == TensorUse::kTransformed) copied += tensor.bytes();
  }
  // Every rank keeps its own host copies, so past this size the tensors need a complete load.
  const uint64_t allowed = (1 << 20) + untied_bytes(schema, no_ties(schema.size())) / 32;
  if (copied > allowed)
    std::ranges::replace(uses_, TensorUse::kTransformed, TensorUse::kRearranged);
}

void PlacedWeights::add_copies(const Schema& schema, std::vector<HeldBox>& parts) {
  for (size_t t = 0; t < schema.size(); ++t) {
    if (uses_[t] != TensorUse::kTransformed || !is_used_here_[t]) continue;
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
  const TensorCrcs first = predict(&staged).value_or(TensorCrcs());
  const bool is_shuffled = on_any_rank(group_, staged.is_shuffled);
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (uses_[t] != TensorUse::kPlaced || !find_at_start(schema()[t])) continue;
    is_proved_[t] = held[t] && held[t] == first[t];
    if (!is_proved_[t] && is_shuffled) findings_.shuffled.insert(schema()[t].name);
  }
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

TensorCrcs PlacedWeights::measure() const { return held_before(memory_->stage({}, execution_)); }

std::optional<TensorCrcs> PlacedWeights::predict(const Staged* staged) const {
  return combine_remainders(group_, *memory_, staged != nullptr ? &staged->after : nullptr);
}

TensorCrcs PlacedWeights::held_before(const Staged& staged) const {
  return combine_remainders(group_, *memory_, &staged.before).value_or(TensorCrcs());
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

void PlacedWeights::judge_load(const TensorCrcs& before, const std::vector<uint64_t>& crcs) {
  const TensorCrcs after = measure();
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (uses_[t] != TensorUse::kPlaced) continue;
    const std::string& name = schema()[t].name;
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
    uses_[t] = TensorUse::kRearranged;
    findings_.rearranged.insert(name);
  }
}

std::vector<std::string> PlacedWeights::names_to_load() const {
  std::vector<std::string> names;
  for (size_t t = 0; t < uses_.size(); ++t) {
    if (is_used_here_[t] || uses_[t] == TensorUse::kUnused) names.push_back(schema()[t].name);
  }
  std::ranges::sort(names, natural_less);
  return names;
}

Proof PlacedWeights::proof() const {
  Proof proof;
  proof.frozen.assign(frozen_.begin(), frozen_.end());
  for (size_t t = 0; t < uses_.size(); ++t) {
    (uses_[t] == TensorUse::kPlaced   ? proof.proved
     : uses_[t] == TensorUse::kUnused ? proof.unused
                                      : proof.reloaded)
        .push_back(schema()[t].name);
  }
  return proof;
}

}  // namespace weightpulse
