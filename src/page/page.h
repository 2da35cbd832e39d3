#pragma once

#include <string>

namespace weightpulse {

/// The HTML of a page up to its heading. The page is forbidden to load anything else. `head` is
/// extra HTML for the page's <head>.
std::string page_start(std::string_view title, std::string_view head = "");

/// Formats `value` with three significant digits, and no exponent.
std::string round_number(double value);
/// Formats `value` with an SI prefix, such as "1.25 MB" for the unit "B".
std::string with_prefix(double value, std::string_view unit);

}  // namespace weightpulse
