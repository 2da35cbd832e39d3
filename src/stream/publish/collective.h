#pragma once

#include <weightpulse/sharded.h>

#include "base/wire.h"

namespace weightpulse {

/// Runs `step` on every rank, and gives all of them what each one wrote. If it throws on any rank,
/// this throws on all, so that none is left waiting.
std::vector<Bytes> together(const Ranks& ranks, const std::function<void(WireWriter&)>& step);

}  // namespace weightpulse
