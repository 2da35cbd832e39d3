#pragma once

#include <weightpulse/folder.h>

namespace weightpulse {

/// Runs any `before_command`. Throws IoError if that fails.
void run_hook_before(const Hooks& hooks, const std::filesystem::path& folder);

}  // namespace weightpulse
