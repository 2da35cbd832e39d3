#pragma once

#include "base/pages.h"
#include "patch/encode.h"
#include "tensor/memory_source.h"

namespace weightpulse {

/// A copy of weights, which edits keep up to date.
class Snapshot {
 public:
  /// Copies `source`, sharing memory between the tensors that `ties` ties. A tensor that has a GPU
  /// in `gpus` is kept on that GPU if `is_on_gpus`, and otherwise in host memory pinned for that
  /// GPU.
  Snapshot(const Source& source, const Ties& ties, const Execution& execution,
           const std::vector<Gpu*>& gpus = {}, bool is_on_gpus = false);

  const MemoryTarget& source() const { return target_; }
  const MutableWeights& weights() const { return weights_; }

  /// Writes `edits` and keeps the old bits in them, so that a second call undoes the first.
  void swap_with(Edits& edits, const Execution& execution) const;

 private:
  MutableWeights lay_out(const Schema& schema, const Ties& ties, const std::vector<Gpu*>& gpus,
                         bool is_on_gpus);

  Pages pages_;
  std::vector<std::shared_ptr<uint8_t>> allocations_;
  MutableWeights weights_;
  MemoryTarget target_;
};

}  // namespace weightpulse
