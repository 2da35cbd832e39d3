#pragma once

#include "patch/join.h"

/// A patch whose segments lie in several objects, its parts. One more object, the *splice*, holds
/// the list of runs that puts the parts' bytes in order, and the patch's header and index.
namespace weightpulse {

/// Writes the splice. The parts in `runs` are numbered from 0, and no run is empty.
void write_splice(const Index& index, std::span<const Run> runs, const Sink& sink);

/// Opens the patch from `objects`: the splice, followed by the parts. Throws CorruptData.
std::shared_ptr<const Blob> open_splice(std::vector<std::shared_ptr<const Blob>> objects);

}  // namespace weightpulse
