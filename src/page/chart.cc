#include "page/chart.h"

#include <algorithm>
#include <cmath>

#include "base/buffer.h"
#include "base/text.h"

namespace weightpulse {
namespace {

// The plot's edges within a picture of 520 by 270.
constexpr double kLeft = 66;
constexpr double kRight = 490;
constexpr double kTop = 12;
constexpr double kBottom = 222;

/// The values of the grid lines, from the plot's bottom edge to its top edge.
std::vector<double> grid_of(const Chart& chart) {
  double least = HUGE_VAL;
  double most = 0;
  double lowest = 0;
  for (const Chart::Line& line : chart.lines) {
    for (const double value : line.values) {
      if (value > 0) least = std::min(least, value);
      most = std::max(most, value);
      if (!chart.logarithmic) lowest = std::min(lowest, value);
    }
  }
  if (most == lowest) least = most = 1;
  std::vector<double> grid;
  if (chart.logarithmic) {
    grid = {std::pow(10, std::floor(std::log10(least)))};
    const double factor = most / least > 1e7 ? 100 : 10;
    while (grid.size() < 2 || grid.back() < most * 0.999) grid.push_back(grid.back() * factor);
    return grid;
  }
  const double span = most - lowest;
  const double decade = std::pow(10, std::floor(std::log10(span / 2)));
  const double spacing = decade * (span / decade > 10 ? 5 : span / decade > 5 ? 2 : 1);
  for (int64_t line = std::lround(std::floor(lowest / spacing)); grid.empty() || grid.back() < most;
       ++line)
    grid.push_back(static_cast<double>(line) * spacing);
  return grid;
}

/// Cuts a long label down to its end, since that is where the labels of steps differ.
std::string shortened(std::string_view label) {
  constexpr size_t kMaxBytes = 15;
  if (label.size() <= kMaxBytes) return std::string(label);
  label.remove_prefix(label.size() - kMaxBytes + 1);
  while (!label.empty() && (label.front() & 0xC0) == 0x80) label.remove_prefix(1);
  return concat("…", label);
}

}  // namespace

std::string escape_html(std::string_view text) {
  const bool is_text = is_utf8(text);
  std::string out;
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    if (byte < 0x20 || (byte >= 0x80 && !is_text)) {
      out += "&#xFFFD;";
    } else if (std::string_view("&<>\"'").find(c) != std::string_view::npos) {
      out += concat("&#", int{byte}, ";");
    } else {
      out += c;
    }
  }
  return out;
}

std::string draw(const Chart& chart) {
  const std::vector<double> grid = grid_of(chart);
  const auto scaled = [&](double value) { return chart.logarithmic ? std::log(value) : value; };
  const auto y_of = [&](double value) {
    const double low = scaled(grid.front());
    return kBottom - (kBottom - kTop) * (scaled(value) - low) / (scaled(grid.back()) - low);
  };
  const size_t count = chart.points.size();
  const auto x_of = [&](size_t point) {
    return kLeft +
           (kRight - kLeft) * (static_cast<double>(point) + 0.5) / static_cast<double>(count);
  };
  const auto text = [](double x, double y, std::string_view anchor, std::string_view words) {
    return concat("<text x='", x, "' y='", y, "' text-anchor='", anchor, "'>", escape_html(words),
                  "</text>");
  };

  std::string svg;
  for (const double value : grid) {
    svg += concat("<path class='grid' d='M", kLeft, " ", y_of(value), "H", kRight, "'/>");
    svg += text(kLeft - 6, y_of(value) + 4, "end", chart.spell(value));
  }
  size_t longest = 1;
  for (const std::string& point : chart.points)
    longest = std::max(longest, shortened(point).size());
  for (size_t point = 0; point < count; point += divide_up(count * (longest + 2), 64))
    svg += text(x_of(point), kBottom + 18, "middle", shortened(chart.points[point]));
  svg += text((kLeft + kRight) / 2, kBottom + 40, "middle", chart.axis);

  std::string legend;
  for (size_t l = 0; l < chart.lines.size(); ++l) {
    const Chart::Line& line = chart.lines[l];
    std::string path;
    std::string dots;
    for (size_t i = 0; i < line.values.size(); ++i) {
      if (chart.logarithmic && line.values[i] <= 0) continue;
      const size_t point = count - line.values.size() + i;
      path += concat(x_of(point), ",", y_of(line.values[i]), " ");
      if (count > 100 && line.values.size() > 1) continue;
      dots += concat("<circle cx='", x_of(point), "' cy='", y_of(line.values[i]),
                     "' r='2.5'><title>", escape_html(chart.points[point]), ": ",
                     chart.spell(line.values[i]), "</title></circle>");
    }
    svg += concat("<g class='c", l, "'><polyline points='", path, "'/>", dots, "</g>");
    if (chart.lines.size() > 1)
      legend += concat("<span class='c", l, "'>● ", escape_html(line.name), "</span> ");
  }
  return concat("<figure><figcaption>", escape_html(chart.title),
                "</figcaption><div class='legend'>", legend,
                "</div><svg viewBox='0 0 520 270' role='img' aria-label='",
                escape_html(chart.title), "'>", svg, "</svg></figure>\n");
}

}  // namespace weightpulse
