#pragma once

#include <weightpulse/fleet.h>

namespace weightpulse {

/// A page that needs nothing else. A head of sequence 0 is unknown, and `notice` tells why.
std::string status_page(const StreamStatus& status, std::string_view notice);

}  // namespace weightpulse
