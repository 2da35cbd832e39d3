#include "profile/report/figures.h"

#include <weightpulse/error.h>

#include <charconv>
#include <cmath>
#include <iomanip>

#include "base/text.h"

namespace weightpulse {
namespace {

/// The number in a label such as "step 70".
std::optional<double> step_in(std::string_view label) {
  constexpr std::string_view kWord = "step ";
  if (!label.starts_with(kWord)) return std::nullopt;
  int64_t step = 0;
  const auto [end, error] = std::from_chars(label.begin() + kWord.size(), label.end(), step);
  if (error != std::errc() || end != label.end()) return std::nullopt;
  return static_cast<double>(step);
}

/// Entries whose labels name no steps count as one step apart.
double steps_between(const Profile::Step& before, const Profile::Step& after) {
  const std::optional<double> first = step_in(before.label);
  const std::optional<double> second = step_in(after.label);
  return first && second ? std::max(1.0, std::abs(*second - *first)) : 1;
}

std::string count_steps(double count) {
  return concat(std::fixed, std::setprecision(0), count, count == 1 ? " step" : " steps");
}

}  // namespace

double ratio(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

std::string percent(double share) { return round_number(100 * share) + "%"; }

Figures::Figures(const Profile& measured) : profile(measured), all{"", measured.elements} {
  if (profile.steps.size() < 2) throw InvalidArgument("this profile has no steps");
  all.changed.resize(profile.steps.back().changed.size());
  const auto count = static_cast<double>(profile.steps.size() - 1);
  double densities = 0;
  double live = 0;
  for (const Profile::Step& step : profile.steps) {
    for (size_t k = 0; k < step.changed.size(); ++k) all.changed.at(k) += step.changed[k];
    relative_bytes += static_cast<double>(step.relative_bytes) / count;
    absolute_bytes += static_cast<double>(step.absolute_bytes) / count;
    densities += step.gradient_density.value_or(0);
    live += step.gradient_density ? 1 : 0;
  }
  if (live != 0) gradient_density = densities / live;

  double total = 0;
  for (size_t s = 1; s < profile.steps.size(); ++s) {
    const double span = steps_between(profile.steps[s - 1], profile.steps[s]);
    is_even = is_even && span == steps_between(profile.steps[0], profile.steps[1]);
    total += span;
  }
  stride = total / count;
}

double Figures::span_of(size_t gap) const { return std::round(stride * static_cast<double>(gap)); }

std::string Figures::steps_in(size_t gap) const {
  if (is_even) return count_steps(span_of(gap));
  return concat("about ", round_number(stride * static_cast<double>(gap)), " steps");
}

std::string Figures::interval() const { return stride == 1 ? "a step" : steps_in(1); }

std::string Figures::bytes_heading() const {
  return stride == 1 ? "Bytes a step" : "Bytes a patch";
}

double Figures::share(const Profile::Group& group, size_t gap) const {
  return ratio(group.changed.at(gap - 1), group.elements * (profile.steps.size() - gap));
}

double Figures::link_for(double bytes) const {
  const double busy = profile.options.utilisation;
  return 8 * bytes * busy / ((1 - busy) * stride * profile.options.step_time.count());
}

std::vector<size_t> Figures::shown_gaps() const {
  std::vector<size_t> gaps;
  for (size_t gap = 1; gap < all.changed.size(); gap *= 2) gaps.push_back(gap);
  gaps.push_back(all.changed.size());
  return gaps;
}

std::string Figures::verdict() const {
  if (all.changed.front() == 0)
    return "Nothing changed. Check that these are the weights of different steps.";
  const double saving = static_cast<double>(profile.dense_bytes) / relative_bytes;
  const std::string finding =
      concat(percent(share(all)), " of the weights change in ", interval(), ", and ");
  const std::string smaller =
      concat(finding, "a patch is ", round_number(saving), " times smaller than the weights.");
  if (saving >= 20) return "Patches suit this run: " + smaller;
  const std::string_view advice =
      " Patches shrink with a narrower dtype, a lower learning rate, or steps that lie closer.";
  if (saving >= 2) return concat("Patches help a little: ", smaller, advice);
  return concat("Patches hardly help: ", finding, "a patch is ", percent(1 / saving),
                " of their size.", advice);
}

std::vector<std::pair<std::string, std::string>> Figures::headlines() const {
  const ProfileOptions& options = profile.options;
  const auto dense = static_cast<double>(profile.dense_bytes);
  const auto by_codec = [&](const auto& spell) {
    return concat(spell(relative_bytes), " relative, ", spell(absolute_bytes), " absolute, ",
                  spell(dense), " dense");
  };
  std::string gaps;
  for (const size_t gap : shown_gaps())
    gaps += concat(gaps.empty() ? "" : ", ", percent(share(all, gap)), " over ", steps_in(gap));
  std::vector<std::pair<std::string, std::string>> lines = {
      {"Weights", concat(profile.elements, " elements, compared across ",
                         count_steps(span_of(profile.steps.size() - 1)))},
      {"Changed", gaps},
      {bytes_heading(), by_codec([](double bytes) { return with_prefix(bytes, "B"); })},
      {"Link needed",
       concat(by_codec([&](double bytes) { return with_prefix(link_for(bytes), "bit/s"); }),
              " (modelled, for ", 100 * options.utilisation, "% utilisation and steps of ",
              options.step_time.count(), " s",
              stride == 1 ? "" : ", with one patch in " + interval(), ")")},
      {"Rounding",
       concat(percent(profile.too_large), " of the floats are so large that one update of ",
              options.learning_rate, " rounds away")},
  };
  if (!profile.step_sizes.empty()) {
    uint64_t moves = 0;
    for (const uint64_t count : profile.step_sizes) moves += count;
    lines.emplace_back("Step sizes", percent(ratio(profile.step_sizes[0], moves)) +
                                         " of the changes go to the neighbouring value");
  }
  if (gradient_density)
    lines.emplace_back("Gradients", percent(*gradient_density) + " of their elements are not zero");
  return lines;
}

}  // namespace weightpulse
