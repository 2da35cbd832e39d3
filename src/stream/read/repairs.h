#pragma once

#include "stream/format/context.h"

namespace weightpulse {

/// Counts consecutive repairs. Endless repairs would hide whatever keeps altering the
/// weights.
class Repairs {
 public:
  /// Warns of `finding`, or throws it as a BaseMismatch after too many consecutive repairs.
  void note(const StreamContext& context, const std::string& finding);
  /// Call when an update has found the weights unaltered.
  void clear() { count_ = 0; }

 private:
  int count_ = 0;
};

}  // namespace weightpulse
