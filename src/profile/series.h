#pragma once

#include <weightpulse/profile.h>

#include "tensor/source.h"

namespace weightpulse {

/// Stored weights with one schema, step after step.
struct Series {
  /// One thread's reader. Returns a cell's bytes at `step`, given its bytes at the step before,
  /// which are empty at step 0. The result stays valid through the next call, but no longer.
  using Reader = std::function<ByteView(size_t step, const Cell& cell, ByteView before)>;

  Schema schema;
  Ties ties;
  std::vector<std::string> labels;
  std::function<Reader()> reader;
  /// Called with the digest of each step but the first, and may throw.
  std::function<void(size_t step, const Digest&)> check = {};
};

/// Takes one cell at a time through all the steps, so memory does not grow with the weights.
Profile profile_series(const Series& series, const ProfileOptions& options);

}  // namespace weightpulse
