#include "base/text.h"

#include <iomanip>
#include <nlohmann/json.hpp>

#include "profile/report/figures.h"

namespace weightpulse {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const std::vector<Profile::Group>& groups, const Figures& figures) {
  Json list = Json::array();
  for (const Profile::Group& group : groups) {
    Json sparsity = Json::array();
    for (size_t gap = 1; gap <= group.changed.size(); ++gap)
      sparsity.push_back(1 - figures.share(group, gap));
    list.push_back({{"name", group.name},
                    {"elements", group.elements},
                    {"changed", group.changed},
                    {"sparsity", sparsity}});
  }
  return list;
}

}  // namespace

std::string to_text(const Profile& profile) {
  constexpr size_t kShownKinds = 5;
  const Figures figures(profile);
  auto lines = figures.headlines();
  std::vector<Profile::Group> kinds = profile.kinds;
  std::ranges::stable_sort(kinds, std::greater(),
                           [](const auto& kind) { return kind.changed.front(); });
  for (size_t i = 0; i < std::min(kShownKinds, kinds.size()) && kinds[i].changed.front() != 0;
       ++i) {
    lines.emplace_back(i == 0 ? "Most changes" : "",
                       concat(percent(figures.share(kinds[i])), " of ", quote(kinds[i].name)));
  }
  std::string text;
  for (const auto& [heading, value] : lines)
    text += concat(std::left, std::setw(14), heading, value, "\n");
  return text + "\n" + figures.verdict();
}

std::string to_json(const Profile& profile) {
  const Figures figures(profile);
  const ProfileOptions& options = profile.options;
  Json steps = Json::array();
  Json pairs = Json::array();
  for (size_t s = 1; s < profile.steps.size(); ++s) {
    const Profile::Step& step = profile.steps[s];
    steps.push_back(
        {{"new", step.label},
         {"changed", step.changed.at(0)},
         {"relative_bytes", step.relative_bytes},
         {"absolute_bytes", step.absolute_bytes},
         {"gradient_density", step.gradient_density ? Json(*step.gradient_density) : Json()}});
    for (size_t gap = 1; gap <= step.changed.size(); ++gap) {
      pairs.push_back({{"old", profile.steps.at(s - gap).label},
                       {"new", step.label},
                       {"gap", gap},
                       {"changed", step.changed[gap - 1]},
                       {"elements", profile.elements}});
    }
  }
  Json exponents = Json::array();
  for (const auto& [exponent, elements, changed] : profile.exponents)
    exponents.push_back({{"exponent", exponent}, {"elements", elements}, {"changed", changed}});
  const Json out = {
      {"verdict", figures.verdict()},
      {"elements", profile.elements},
      {"dense_bytes", profile.dense_bytes},
      {"stride", figures.stride},
      {"sparsity", json_of({figures.all}, figures)[0]["sparsity"]},
      {"relative_bytes", figures.relative_bytes},
      {"absolute_bytes", figures.absolute_bytes},
      {"gradient_density", figures.gradient_density ? Json(*figures.gradient_density) : Json()},
      {"learning_rate", options.learning_rate},
      {"too_large", profile.too_large},
      {"bandwidth",
       {{"step_time", options.step_time.count()},
        {"utilisation", options.utilisation},
        {"dense", figures.link_for(static_cast<double>(profile.dense_bytes))},
        {"relative", figures.link_for(figures.relative_bytes)},
        {"absolute", figures.link_for(figures.absolute_bytes)}}},
      {"step_sizes", profile.step_sizes},
      {"exponents", exponents},
      {"kinds", json_of(profile.kinds, figures)},
      {"layers", json_of(profile.layers, figures)},
      {"tensors", json_of(profile.tensors, figures)},
      {"steps", steps},
      {"pairs", pairs}};
  return out.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace weightpulse
