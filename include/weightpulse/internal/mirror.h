#pragma once

#include <weightpulse/patch.h>

namespace weightpulse {

/// Stands for weights that may move, or that the library cannot address, such as a framework's
/// variables. The library patches and proves the memory that `attach` gives. Where that memory is
/// a host copy, the mirror passes the changes on to the real weights.
class Mirror {
 public:
  virtual ~Mirror() = default;

  /// Returns the memory to patch, which must stay valid until the next call, and for as long as an
  /// update that was prepared against it. `tensors` are the stream's. `views` are as in
  /// ModelDescription, or "{}" for a stream of checkpoints.
  virtual MutableWeights attach(const std::vector<TensorInfo>& tensors,
                                const std::string& views) = 0;
  /// Whether `attach` must be called again, though the stream's tensors are the same.
  virtual bool has_moved() { return false; }
  /// Copies the real weights to their host copy, or names those that differ from the copy.
  virtual std::vector<std::string> read_back() { return {}; }
  /// Does all that can be done before the pause, and returns any function that writes `names` once
  /// the host copy has had `update`. `names` holds what `update` changes and what `read_back`
  /// named. `update` is empty if the copy needs none.
  virtual std::function<void()> stage(const std::vector<std::string>& /*names*/,
                                      const std::optional<Update>& /*update*/) {
    return {};
  }
};

}  // namespace weightpulse
