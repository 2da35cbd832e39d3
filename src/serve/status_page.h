#pragma once

#include <weightpulse/fleet.h>

namespace weightpulse {

struct StreamIdentity {
  std::string name;
  std::string id = {};
  std::map<std::string, Version> tags = {};
};

/// A self-contained HTML page. If the head's sequence is 0, the head is unknown, and `notice` tells
/// why.
std::string status_page(const StreamIdentity& stream, const StreamStatus& status,
                        std::string_view notice);

}  // namespace weightpulse
