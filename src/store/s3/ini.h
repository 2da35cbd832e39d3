#pragma once

#include <map>
#include <string>

namespace weightpulse {

/// Adds the settings of one section of an AWS profile file. Returns whether the section is there.
/// Those of a sub-section get names like "s3.addressing_style".
bool read_ini_section(std::string_view text, std::string_view wanted,
                      std::map<std::string, std::string>& settings);

}  // namespace weightpulse
