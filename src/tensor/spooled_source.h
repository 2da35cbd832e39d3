#pragma once

#include <map>

#include "base/spool.h"
#include "tensor/source.h"

namespace weightpulse {

/// A copy of weights, in a temporary file unless it is small.
class SpooledSource : public Source {
 public:
  /// Copies in the tensors of `more`, whose names must be new, and returns their digest. Ties
  /// within `more` are kept.
  Digest add(const Source& more, const Execution& execution, std::string_view stage);
  /// Makes what was added readable.
  void finish();
  std::unique_ptr<Reader> reader() const override;

 private:
  Spool bytes_;
  /// Each tensor with its offset in `bytes_`.
  std::map<std::string, std::pair<TensorInfo, uint64_t>> added_;
  std::vector<uint64_t> offsets_;
};

}  // namespace weightpulse
