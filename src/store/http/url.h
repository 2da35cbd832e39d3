#pragma once

#include <string>
#include <string_view>

namespace weightpulse {

/// Escapes all but unreserved characters and those in `keep`, as AWS's canonical form does.
std::string percent_encode(std::string_view text, std::string_view keep = "");
std::string percent_decode(std::string_view text);

/// `url` without its password and query, either of which may be a secret.
std::string public_part(std::string_view url);

}  // namespace weightpulse
