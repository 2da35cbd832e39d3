#pragma once

#include "stream/format/context.h"

namespace weightpulse {

/// Repeats `round` until interrupted. A fault that may be temporary is logged once, and so is the
/// recovery. A fault that needs a person is thrown, as is a TrustError in the first round, which
/// means wrong keys. The argument of `round` is how long it may wait for a new version.
[[noreturn]] void repeat_forever(const StreamContext& context,
                                 const std::function<void(Seconds)>& round);

}  // namespace weightpulse
