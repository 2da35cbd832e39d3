#pragma once

#include <weightpulse/execution.h>

#include <map>
#include <string>

namespace weightpulse {

/// Runs `command` in the shell with extra `variables`, and waits. The output is returned if
/// `capture`, and otherwise goes to our stderr. An interrupt or the timeout kills the command.
/// Throws IoError unless the exit status is 0. Messages say `label`, since the command may hold a
/// secret.
std::string run_shell(const std::string& command, const std::string& label,
                      const std::map<std::string, std::string>& variables, bool capture,
                      Seconds timeout);

}  // namespace weightpulse
