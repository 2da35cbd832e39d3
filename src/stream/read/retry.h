#pragma once

#include "stream/format/context.h"

namespace weightpulse {

/// Repeats `round` until interrupted. A fault that may pass is reported, and followed by a pause.
/// One that needs a person, or a refusal in the first round, which means wrong keys, is thrown.
[[noreturn]] void repeat_forever(const StreamContext& context, const std::function<void()>& round);

}  // namespace weightpulse
