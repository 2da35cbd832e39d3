#pragma once

#include "stream/format/context.h"

namespace weightpulse {

/// Counts the repairs in a row. Endless ones would hide something that keeps altering the weights.
class Repairs {
 public:
  /// Warns of `finding`, or throws it as a BaseMismatch if there have been too many.
  void note(const StreamContext& context, const std::string& finding);
  /// An update found the weights as they had been left.
  void clear() { count_ = 0; }

 private:
  int count_ = 0;
};

}  // namespace weightpulse
