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
    std::vector<double> values;  ///< For the last points, where there are fewer values than points.
  };

  std::string title;
  std::string axis;  ///< What the points are.
  std::vector<std::string> points;
  std::vector<Line> lines;
  std::function<std::string(double)> spell;
  bool logarithmic = false;  ///< Zeros are then left out.
};

/// An HTML figure with inline SVG.
std::string draw(const Chart& chart);

}  // namespace weightpulse
