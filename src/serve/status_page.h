#pragma once

#include <weightpulse/fleet.h>

namespace weightpulse {

/// A self-contained HTML page. If the head's sequence is 0, the head is unknown, and `notice` tells
/// why.
std::string status_page(const StreamStatus& status, std::string_view notice);

}  // namespace weightpulse
