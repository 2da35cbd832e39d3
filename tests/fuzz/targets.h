#pragma once

#include "support/model.h"

namespace weightpulse::test {

/// Feeds bytes to parsers. It may throw Error; any other exception, or a crash, is a fault.
struct FuzzTarget {
  std::string name;
  void (*run)(ByteView input);
};

const std::vector<FuzzTarget>& fuzz_targets();

/// Valid inputs for each target, by its name.
std::multimap<std::string, Bytes> fuzz_seeds();

/// The weights that patches are applied to, before and after a step.
const Model& fuzz_model(bool after);

/// The patches whose segments the target "segment" replaces: relative, absolute and an anchor.
const std::vector<Patch>& fuzz_patches();

/// A new stream of three versions, with a catalog.
std::shared_ptr<Store> fuzz_stream();

}  // namespace weightpulse::test
