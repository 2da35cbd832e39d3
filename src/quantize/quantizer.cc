#include "quantize/quantizer.h"

#include "group/collectives.h"
#include "patch/snapshot.h"
#include "quantize/source.h"

namespace weightpulse {
namespace {

bool has_global_scale(const NamedMatrix& named) {
  return named.matrix.format.scaling == kernels::Scaling::kUnderGlobal;
}

/// A copy of the input, on the GPU that has it or else on the host.
Input copy_of(const Input& input, const Execution& execution) {
  const RangeSource own(input.share->source(), {{input.index, 0, input.size()}});
  struct Copy {
    Snapshot snapshot;
    std::optional<Share> share = {};
  };
  const std::shared_ptr<Copy> copy(
      new Copy{Snapshot(own, own.ties(), {execution.threads}, gpus_of(own), true)});
  copy->share.emplace(copy->snapshot.source(), Schema{input.whole()}, std::vector{input.offset()});
  return {{copy, &*copy->share}, 0};
}

/// Raises `bands` and `largest` to the largest values of any rank.
void pool(Group& group, BandBounds& bands, std::map<std::string, uint32_t>& largest) {
  const std::vector<Bytes> messages = exchange_written(group, [&](WireWriter& out) {
    out.varint(largest.size());
    for (const auto& [name, bits] : largest) {
      out.sized(as_bytes(name));
      out.fixed(bits);
    }
    for (const auto& [key, bounds] : bands) {
      out.sized(as_bytes(key));
      out.sized({reinterpret_cast<const uint8_t*>(bounds.data()), std::span(bounds).size_bytes()});
    }
  });
  for (const Bytes& message : messages) {
    WireReader in(message);
    for (uint64_t left = in.varint(); left != 0; --left) {
      uint32_t& bits = largest[std::string(as_text(in.sized()))];
      bits = std::max(bits, in.fixed<uint32_t>());
    }
    while (!in.rest().empty()) {
      const auto own = bands.find(std::string(as_text(in.sized())));
      WireReader theirs(in.sized());
      if (own == bands.end()) continue;
      for (kernels::Bounds& bounds : own->second) bounds.add(theirs.fixed<kernels::Bounds>());
    }
  }
}

}  // namespace

Quantizer::Quantizer(const Recipe& recipe, const Cast& cast,
                     std::shared_ptr<const ModelDescription> model, Execution execution)
    : recipe_(recipe), planner_(recipe, cast, std::move(model)), execution_(std::move(execution)) {
  for (const auto& [name, scale] : recipe.details().global_scales)
    by_global_scale_[{owner_of(owner_of(name)), scale}].push_back(name);
}

const std::vector<std::string>& Quantizer::sharing_global_scale(const std::string& matrix) const {
  return by_global_scale_.at(
      {owner_of(owner_of(matrix)), recipe_.details().global_scales.at(matrix)});
}

Share Quantizer::quantize(Share given) {
  Group alone;
  return quantize(std::move(given), alone);
}

std::vector<TensorPlan> Quantizer::Step::plan(std::optional<Share> given, bool is_last) {
  Planner& planner = quantizer_.planner_;
  std::vector<Input> inputs = std::exchange(unplanned_, {});
  if (given) {
    const auto share = std::make_shared<const Share>(std::move(*given));
    for (size_t i = 0; i < share->wholes().size(); ++i) {
      planner.note(share->wholes()[i]);
      inputs.push_back({share, i});
    }
  }
  std::vector<TensorPlan> plans;
  for (Input& input : inputs) {
    if (is_last || !planner.lacks_orientation(input.whole())) {
      plans.push_back(planner.plan(std::move(input)));
    } else {
      unplanned_.push_back(std::move(input));
    }
  }
  measure_largest(plans, largest_, quantizer_.execution_);
  for (const TensorPlan& plan : plans) {
    for (const NamedMatrix& named : plan.matrices) {
      if (has_global_scale(named) && named.matrix.end - named.matrix.first == named.matrix.rows)
        seen_whole_.insert(named.name);
    }
  }
  return plans;
}

bool Quantizer::Step::is_ready(const TensorPlan& plan) const {
  const auto is_seen = [&](const std::string& name) { return seen_whole_.contains(name); };
  return std::ranges::all_of(plan.matrices, [&](const NamedMatrix& named) {
    return !is_straddled(named.matrix) &&
           (!has_global_scale(named) ||
            std::ranges::all_of(quantizer_.sharing_global_scale(named.name), is_seen));
  });
}

/// The rollout checkpoint's scale is halved until it covers the weights. That moves each block's
/// scale by one exponent, and so changes hardly any code.
void Quantizer::Step::choose_global_scales(std::vector<TensorPlan>& plans) const {
  constexpr float kLargestCovered = 464;  // Anything up to this rounds to the largest E4M3 value.
  for (TensorPlan& plan : plans) {
    for (NamedMatrix& named : plan.matrices) {
      if (!has_global_scale(named)) continue;
      uint32_t largest = 0;
      for (const std::string& name : quantizer_.sharing_global_scale(named.name)) {
        if (const auto found = largest_.find(name); found != largest_.end())
          largest = std::max(largest, found->second);
      }
      kernels::Format& format = named.matrix.format;
      const float scale =
          kernels::rounded(kernels::float_of(largest) / kernels::reach_of(format), format.weights);
      format.global = quantizer_.recipe_.details().global_scales.at(named.name);
      while (kernels::is_finite(scale) && format.global * scale > kLargestCovered)
        format.global /= 2;
    }
  }
}

Share Quantizer::Step::add(Share given) {
  const Source* lent = &given.source();
  const auto secure = [&](Input& input) {
    if (&input.share->source() == lent) input = copy_of(input, quantizer_.execution_);
  };
  std::vector<TensorPlan> plans = plan(std::move(given), false);
  for (Input& input : unplanned_) secure(input);
  // Only a whole matrix can be what an earlier one waits for.
  if (!seen_whole_.empty())
    std::ranges::move(std::exchange(waiting_, {}), std::back_inserter(plans));
  std::vector<TensorPlan> ready;
  for (TensorPlan& each : plans) {
    const bool waits = !is_ready(each);
    if (waits) secure(each.input);
    (waits ? waiting_ : ready).push_back(std::move(each));
  }
  choose_global_scales(ready);
  return quantized_share(std::move(ready), {});
}

Share Quantizer::Step::finish(Group& group, std::optional<Share> last) {
  std::vector<TensorPlan> plans = plan(std::move(last), true);
  std::ranges::move(std::exchange(waiting_, {}), std::back_inserter(plans));
  BandBounds bands = measure_shared_bands(plans);
  pool(group, bands, largest_);
  choose_global_scales(plans);
  return quantized_share(std::move(plans), bands);
}

}  // namespace weightpulse
