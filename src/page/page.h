#pragma once

#include <string>

namespace weightpulse {

/// Up to the heading of a page that may load nothing else. `head` is more HTML for its head.
std::string page_start(std::string_view title, std::string_view head = "");

/// With three significant digits, and no exponent.
std::string round_number(double value);
/// Such as "1.25 MB" for the unit "B".
std::string with_prefix(double value, std::string_view unit);

}  // namespace weightpulse
