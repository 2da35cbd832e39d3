#pragma once

#include <functional>
#include <string>
#include <vector>

namespace weightpulse {

/// Makes any text safe inside an HTML element or a quoted attribute.
std::string escape_html(std::string_view text);

/// Lines over evenly spaced, labelled points.
struct Chart {
  struct Line {
    std::string name;
    /// With fewer values than points, the values belong to the last points.
    std::vector<double> values;
  };

  std::string title;
  std::string axis;  ///< The caption of the horizontal axis.
  std::vector<std::string> points;
  std::vector<Line> lines;
  std::function<std::string(double)> spell;
  bool logarithmic = false;  ///< A logarithmic chart leaves zeros out.
};

/// An HTML figure with inline SVG.
std::string draw(const Chart& chart);

}  // namespace weightpulse
