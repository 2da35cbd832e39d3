#include <weightpulse/execution.h>

namespace weightpulse {

std::string_view version() { return WEIGHTPULSE_VERSION; }

}  // namespace weightpulse
