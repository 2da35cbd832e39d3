#pragma once

#include <weightpulse/execution.h>

#include <algorithm>

#include "base/crypto.h"

namespace weightpulse {

/// Pauses that double up to a limit, each shortened at random so that clients do not retry in step.
class Backoff {
 public:
  Backoff(Seconds first, Seconds longest) : first_(first), longest_(longest), next_(first) {}

  Seconds next() {
    const Seconds pause = next_ * (0.5 + random_bytes(1)[0] / 512.0);
    next_ = std::min(2 * next_, longest_);
    return pause;
  }
  void reset() { next_ = first_; }

 private:
  Seconds first_;
  Seconds longest_;
  Seconds next_;
};

}  // namespace weightpulse
