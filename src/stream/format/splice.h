#pragma once

#include "patch/join.h"

/// A patch whose segments lie in several objects, its parts. One more object holds the list
/// of runs that puts them in order, and the patch's header and index.
namespace weightpulse {

/// Writes that object. The parts of `runs` count from 0, and none is empty.
void write_splice(const Index& index, std::span<const Run> runs, const Sink& sink);

/// The patch, from that object followed by the parts. Throws CorruptData.
std::shared_ptr<const Blob> open_splice(std::vector<std::shared_ptr<const Blob>> objects);

}  // namespace weightpulse
