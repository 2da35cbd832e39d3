#include "profile/tally.h"

#include <cmath>

#include "base/text.h"
#include "patch/container.h"
#include "profile/groups.h"

namespace weightpulse {
namespace {

template <typename Counts>
void add_to(Counts& sums, const Counts& more) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += more[i];
}

/// Zeros and subnormals count as one below the smallest normal exponent.
int exponent_of_field(size_t field, DType dtype) {
  const bool has_one_zero = dtype == DType::kF8E4M3Fnuz || dtype == DType::kF8E5M2Fnuz;
  return static_cast<int>(field) - (1 << (traits(dtype).exponent_bits - 1)) +
         (has_one_zero ? 0 : 1);
}

/// The share of floats that `update` cannot move: rounding to nearest swallows an update of less
/// than half the spacing between floats.
double share_too_large(const ExponentCounts& held, double update) {
  uint64_t large = 0;
  uint64_t all = 0;
  for (const auto& [dtype, counts] : held) {
    const auto fraction_bits =
        static_cast<int>(traits(dtype).bits - 1 - traits(dtype).exponent_bits);
    for (size_t field = 0; field < counts.size(); ++field) {
      const int exponent = exponent_of_field(std::max<size_t>(field, 1), dtype);
      if (std::ldexp(0.5, exponent - fraction_bits) > update) large += counts[field];
      all += counts[field];
    }
  }
  return all == 0 ? 0 : static_cast<double>(large) / static_cast<double>(all);
}

}  // namespace

void check_profile_options(const ProfileOptions& options) {
  const auto require = [](bool holds, std::string_view rule, auto value) {
    if (!holds) throw InvalidArgument(concat(rule, ", but it is ", value));
  };
  check_cast_target(options.cast.dtype);
  require(options.max_gap >= 1 && options.max_gap <= kMaxGap,
          "the longest gap must be from 1 to 32", options.max_gap);
  require(options.learning_rate >= 0 && std::isfinite(options.learning_rate),
          "the learning rate must be 0 or more", options.learning_rate);
  require(options.step_time > Seconds(0) && std::isfinite(options.step_time.count()),
          "the step time must be above 0", options.step_time.count());
  require(options.utilisation > 0 && options.utilisation < 1,
          "the utilisation must lie between 0 and 1", options.utilisation);
}

StepTally::StepTally(const Schema& schema, const std::vector<Cell>& cells, size_t gaps)
    : schema_(schema),
      cells_(cells),
      gaps_(gaps),
      stored_(cells.size()),
      remainders_(cells.size()),
      changed_(schema.size() * gaps) {}

void StepTally::add(size_t cell, const CellStep& step) {
  const size_t t = cells_[cell].tensor;
  const std::scoped_lock lock(mutex_);
  stored_[cell] = step.stored;
  remainders_[cell] = step.remainders.after;
  for (size_t k = 0; k < gaps_; ++k) changed_[t * gaps_ + k] += step.changed[k];
  if (!has_float_lanes(schema_[t].dtype)) return;
  add_to(left_[schema_[t].dtype], step.left);
  add_to(entered_[schema_[t].dtype], step.entered);
  add_to(step_sizes_, step.step_sizes);
}

Tally::Tally(const Schema& schema, Ties ties, const ProfileOptions& options,
             std::string first_label)
    : schema_(schema), ties_(std::move(ties)), cells_(cells_of(schema_, ties_)) {
  profile_.options = options;
  profile_.options.execution = {};
  profile_.elements = untied_elements(schema_, ties_);
  profile_.dense_bytes = untied_bytes(schema_, ties_);
  profile_.steps.push_back({std::move(first_label)});
  profile_.step_sizes.resize(CellStep().step_sizes.size());
  for (const TensorInfo& tensor : schema_)
    profile_.tensors.push_back({tensor.name, tensor.elements()});
}

void Tally::add_start(const Cell& cell, const kernels::ByteCounts& exponents) {
  const DType dtype = schema_[cell.tensor].dtype;
  const std::scoped_lock lock(mutex_);
  if (has_float_lanes(dtype)) add_to(held_[dtype], exponents);
}

Digest Tally::add(const StepTally& step, std::string label,
                  std::optional<double> gradient_density) {
  Profile::Step summary = {std::move(label), std::vector<uint64_t>(step.gaps_), 0, 0,
                           gradient_density};
  for (size_t t = 0; t < schema_.size(); ++t) {
    profile_.tensors[t].changed.resize(step.gaps_);
    for (size_t k = 0; k < step.gaps_; ++k) {
      profile_.tensors[t].changed[k] += step.changed_[t * step.gaps_ + k];
      summary.changed[k] += step.changed_[t * step.gaps_ + k];
    }
  }
  for (const auto& [dtype, left] : step.left_) {
    kernels::ByteCounts& held = held_[dtype];
    for (size_t field = 0; field < held.size(); ++field) {
      if (held[field] != 0) {
        Profile::Exponent& row = exponents_[exponent_of_field(field, dtype)];
        row.elements += held[field];
        row.changed += left[field];
      }
      held[field] += step.entered_.at(dtype)[field] - left[field];
    }
  }
  for (size_t i = 0; i < step.step_sizes_.size(); ++i)
    profile_.step_sizes[i] += step.step_sizes_[i];

  Index index = {.base = Digest(), .changed = summary.changed[0], .schema = schema_, .ties = ties_};
  index.crcs = tensor_crcs(schema_, ties_, step.remainders_);
  const auto size_under = [&](Codec codec) {
    index.segments.clear();
    for (size_t i = 0; i < cells_.size(); ++i) {
      const auto [coding, size] = step.stored_[i][static_cast<size_t>(codec)];
      if (size != 0) index.segments.push_back({cells_[i], coding, 0, size, 0});
    }
    return encoded_size(index);
  };
  summary.relative_bytes = size_under(Codec::kRelative);
  summary.absolute_bytes = size_under(Codec::kAbsolute);
  profile_.steps.push_back(std::move(summary));
  return digest_of(schema_, index.crcs);
}

Profile Tally::finish() const {
  Profile profile = profile_;
  profile.tensors.clear();
  for (size_t t = 0; t < schema_.size(); ++t) {
    if (ties_[t] == t) profile.tensors.push_back(profile_.tensors[t]);
  }
  profile.layers = group_by(profile.tensors, layer_of);
  profile.kinds = group_by(profile.tensors, kind_of);
  for (const auto& [exponent, row] : exponents_)
    profile.exponents.push_back({exponent, row.elements, row.changed});
  while (!profile.step_sizes.empty() && profile.step_sizes.back() == 0)
    profile.step_sizes.pop_back();
  profile.too_large = share_too_large(held_, profile.options.learning_rate);
  return profile;
}

}  // namespace weightpulse
