#include <weightpulse/error.h>

#include <algorithm>
#include <iomanip>

#include "base/file.h"
#include "base/text.h"
#include "page/chart.h"
#include "profile/report/figures.h"

namespace weightpulse {
namespace {

std::string short_percent(double share) { return concat(std::setprecision(3), 100 * share, "%"); }
std::string short_bytes(double bytes) { return with_prefix(bytes, "B"); }

/// The labels of the steps, without the folders and the ending that all of them share.
std::vector<std::string> step_names(const Profile& profile) {
  std::vector<std::string> names;
  for (size_t s = 1; s < profile.steps.size(); ++s) {
    const fs::path path = profile.steps[s].label;
    const bool named_by_folder =
        !path.has_filename() || path.filename() == fs::path(profile.steps[s - 1].label).filename();
    const fs::path name =
        named_by_folder && path.has_parent_path() ? path.parent_path().filename() : path.filename();
    names.push_back(name.extension() == ".safetensors" ? name.stem() : name);
  }
  return names;
}

std::string charts_over_time(const Figures& figures) {
  const Profile& profile = figures.profile;
  Chart changed = {"Share changed, over time", "", step_names(profile), {}, short_percent, true};
  for (const size_t gap : figures.shown_gaps()) {
    Chart::Line& line = changed.lines.emplace_back(Chart::Line{figures.steps_in(gap), {}});
    for (size_t s = gap; s < profile.steps.size(); ++s)
      line.values.push_back(ratio(profile.steps[s].changed.at(gap - 1), profile.elements));
  }
  Chart bytes = {figures.bytes_heading(),
                 "",
                 changed.points,
                 {{"relative", {}}, {"absolute", {}}, {"dense", {}}},
                 short_bytes,
                 true};
  for (size_t s = 1; s < profile.steps.size(); ++s) {
    bytes.lines[0].values.push_back(static_cast<double>(profile.steps[s].relative_bytes));
    bytes.lines[1].values.push_back(static_cast<double>(profile.steps[s].absolute_bytes));
    bytes.lines[2].values.push_back(static_cast<double>(profile.dense_bytes));
  }
  return draw(changed) + draw(bytes);
}

std::string charts_of_means(const Figures& figures) {
  const Profile& profile = figures.profile;
  const auto single = [](std::string title, std::string axis, bool logarithmic) {
    return Chart{std::move(title), std::move(axis), {}, {{}}, short_percent, logarithmic};
  };
  const auto add = [](Chart& chart, std::string point, double value) {
    chart.points.push_back(std::move(point));
    chart.lines[0].values.push_back(value);
  };
  Chart gaps = single("Share changed over k steps", "k", false);
  for (size_t gap = 1; gap <= figures.all.changed.size(); ++gap)
    add(gaps, concat(figures.span_of(gap)), figures.share(figures.all, gap));
  Chart layers = single(concat("Share changed in ", figures.interval(), ", by layer"), "", false);
  for (const Profile::Group& layer : profile.layers) add(layers, layer.name, figures.share(layer));

  Chart exponents = single("Floats by exponent", "weights from 2 to this power", true);
  exponents.lines = {{"share of them that change in " + figures.interval(), {}},
                     {"share of all floats", {}}};
  uint64_t floats = 0;
  for (const Profile::Exponent& row : profile.exponents) floats += row.elements;
  for (const Profile::Exponent& row : profile.exponents) {
    // A few stray values would stretch the axis over a hundred empty powers.
    if (ratio(row.elements, floats) < 1e-6) continue;
    add(exponents, concat(row.exponent), ratio(row.changed, row.elements));
    exponents.lines[1].values.push_back(ratio(row.elements, floats));
  }
  Chart sizes = single("Share of the changes, by how far they go",
                       "at least this many representable values", true);
  uint64_t moves = 0;
  for (const uint64_t count : profile.step_sizes) moves += count;
  for (size_t i = 0; i < profile.step_sizes.size(); ++i)
    add(sizes, concat(uint64_t{1} << i), ratio(profile.step_sizes[i], moves));
  return draw(gaps) + draw(layers) + draw(exponents) + draw(sizes);
}

std::string table(std::string_view noun, std::vector<Profile::Group> groups, const Figures& figures,
                  bool open) {
  constexpr size_t kMaxRows = 2000;
  std::string html = concat("<details", open ? " open" : "", "><summary>Share changed, by ", noun);
  if (groups.size() > kMaxRows) {
    html += concat(": the ", kMaxRows, " of ", groups.size(), " with the most changes");
    std::ranges::stable_sort(groups, std::greater(),
                             [](const auto& group) { return group.changed.front(); });
    groups.resize(kMaxRows);
  } else {
    std::ranges::sort(groups, natural_less, &Profile::Group::name);
  }
  html += "</summary><table><tr><th>Name<th>Elements";
  for (const size_t gap : figures.shown_gaps()) html += "<th>" + figures.steps_in(gap);
  for (const Profile::Group& group : groups) {
    html += concat("\n<tr><td>", escape_html(group.name), "<td>", group.elements);
    for (const size_t gap : figures.shown_gaps())
      html += "<td>" + percent(figures.share(group, gap));
  }
  return html + "</table></details>\n";
}

}  // namespace

void write_html(const Profile& profile, const fs::path& path) {
  const fs::path page = local_path(path);
  const Figures figures(profile);
  for (const Profile::Step& step : profile.steps) {
    std::error_code unless_both_exist;
    if (fs::equivalent(step.label, page, unless_both_exist))
      throw InvalidArgument(concat("the output ", path, " is one of the inputs"));
  }
  std::string html = concat(page_start("Sparsity profile"), "<p id='verdict'>",
                            escape_html(figures.verdict()), "</p>\n<dl>");
  for (const auto& [heading, value] : figures.headlines())
    html += concat("<dt>", heading, "<dd>", escape_html(value));
  html += concat("</dl>\n<main>", charts_over_time(figures), charts_of_means(figures), "</main>\n",
                 table("kind of tensor", profile.kinds, figures, true),
                 table("layer", profile.layers, figures, false),
                 table("tensor", profile.tensors, figures, false), "</html>\n");
  replace_file(page, as_bytes(html));
}

}  // namespace weightpulse
