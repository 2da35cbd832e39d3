#pragma once

#include "base/text.h"
#include "stream/format/context.h"

namespace weightpulse {

/// Counts the repairs in a row. Endless ones would hide something that keeps altering the weights.
class Repairs {
 public:
  /// Warns of `finding`, or throws it as a BaseMismatch if there have been too many.
  void note(const StreamContext& context, const std::string& finding) {
    constexpr int kMaxRepairs = 8;
    if (++count_ > kMaxRepairs) {
      count_ = 0;
      throw BaseMismatch(
          concat(finding, "; after ", kMaxRepairs,
                 " repairs in a row, something else must be writing to the weights"));
    }
    context.warn(finding + "; repairing the weights");
  }
  /// An update found the weights as they had been left.
  void clear() { count_ = 0; }

 private:
  int count_ = 0;
};

}  // namespace weightpulse
