#pragma once

#include <weightpulse/execution.h>
#include <weightpulse/weights.h>

#include <array>
#include <compare>
#include <string>

namespace weightpulse {

#pragma GCC visibility push(default)

/// The identity of weights: a hash of their names, dtypes, shapes and bytes, and of nothing else. A
/// digest detects accidental damage; stopping forgery takes a signed stream.
struct Digest {
  std::array<uint8_t, 32> bytes = {};

  std::string hex() const;
  bool operator==(const Digest&) const = default;
};

/// The digest that `weights` have after `cast`.
Digest digest(const Weights& weights, const Execution& execution = {}, const Cast& cast = {});

#pragma GCC visibility pop

}  // namespace weightpulse
