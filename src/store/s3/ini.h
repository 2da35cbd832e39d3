#pragma once

#include <map>
#include <string>

namespace weightpulse {

/// Adds the settings of one section of an AWS profile file, and returns whether the section exists.
/// Settings in a sub-section get names like "s3.addressing_style". Throws InvalidArgument, naming
/// `label` and the line, for text that AWS's tools would refuse or take for something else.
bool read_ini_section(std::string_view text, const std::string& label, std::string_view wanted,
                      std::map<std::string, std::string>& settings);

}  // namespace weightpulse
