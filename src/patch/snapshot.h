#pragma once

#include "base/pages.h"
#include "patch/encode.h"
#include "tensor/memory_source.h"

namespace weightpulse {

/// A copy of weights, which edits keep up to date.
class Snapshot {
 public:
  /// Copies `source`, sharing memory between the tensors that `ties` ties.
  Snapshot(const Source& source, const Ties& ties, const Execution& execution);

  const MemoryTarget& source() const { return target_; }
  const MutableWeights& weights() const { return weights_; }

  /// Writes `edits` and keeps the old bits in them, so that a second call undoes the first.
  void swap_with(Edits& edits, const Execution& execution) const;

 private:
  MutableWeights lay_out(const Schema& schema, const Ties& ties);

  Pages pages_;
  MutableWeights weights_;
  MemoryTarget target_;
};

}  // namespace weightpulse
