#pragma once

#include <weightpulse/execution.h>

#include <map>
#include <string>

namespace weightpulse {

/// Runs `command` in the shell with extra `variables`, and waits for it. Its output is returned if
/// `capture`, and otherwise joins our stderr. An interrupt or the timeout ends it. Throws IoError
/// unless it exits with 0; the message calls it `label`, since a command may hold a secret.
std::string run_shell(const std::string& command, const std::string& label,
                      const std::map<std::string, std::string>& variables, bool capture,
                      Seconds timeout);

}  // namespace weightpulse
