#pragma once

#include <weightpulse/patch.h>

namespace weightpulse {

/// Stands for weights that may move, or that the library cannot address, such as a framework's
/// variables. The library patches and proves the memory that `attach` gives. Where that memory is
/// a host copy, the mirror passes the changes on to the real weights.
class Mirror {
 public:
  virtual ~Mirror() = default;

  /// Returns the memory to patch, which must stay valid until the next call, and for as long as any
  /// update that was prepared against that memory lives. `tensors` are the stream's. `views` are as
  /// in ModelDescription, or "{}" for a stream of checkpoints.
  virtual MutableWeights attach(const std::vector<TensorInfo>& tensors,
                                const std::string& views) = 0;
  /// Whether `attach` must be called again, though the stream's tensors are the same.
  virtual bool has_moved() { return false; }
  /// Copies the real weights to their host copy, or returns the names of the tensors that differ
  /// from the copy.
  virtual std::vector<std::string> read_back() { return {}; }
  /// Does all the work that can precede the pause. May return a function that writes the tensors
  /// `names`, to be called after `update` is committed to the host copy. `names` holds what
  /// `update` changes and what `read_back` returned. `update` is empty if the host copy needs no
  /// change.
  virtual std::function<void()> stage(const std::vector<std::string>& /*names*/,
                                      const std::optional<Update>& /*update*/) {
    return {};
  }
};

}  // namespace weightpulse
