#pragma once

#include "stream/format/context.h"

namespace weightpulse {

/// Repeats `round` until interrupted. A fault that may pass is logged once, and so is its end.
/// One that needs a person, or a refusal in the first round, which means wrong keys, is thrown.
/// `round` is told how long it may wait for news.
[[noreturn]] void repeat_forever(const StreamContext& context,
                                 const std::function<void(Seconds)>& round);

}  // namespace weightpulse
