#pragma once

#include <weightpulse/patch.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// Stands for weights that may move, or that the library cannot address, such as a framework's
/// variables. It patches and proves what `attach` gives, and passes the changes on through this.
class Mirror {
 public:
  virtual ~Mirror() = default;

  /// Returns the host copy, which must stay valid until the next call, and for as long as an update
  /// that was prepared against it. `tensors` are those that it should have. `views` are those
  /// of ModelDescription: "{}" for a stream of checkpoints that has none, and otherwise empty.
  virtual MutableWeights attach(const std::vector<TensorInfo>& tensors,
                                const std::string& views) = 0;
  /// Whether `attach` must be called again, though the stream's tensors are the same.
  virtual bool has_moved() { return false; }
  /// Looks at the real weights: either copies them to the host, or names those that differ from it.
  virtual std::vector<std::string> read_back() = 0;
  /// Does all that can be done before the pause, and returns the function that writes `names`. It
  /// is called once the host copy has had `update`, which is empty if the copy needs none.
  /// `names` holds what `update` changes, and what `read_back` named, which must be written whole.
  /// The function may be empty.
  virtual std::function<void()> stage(const std::vector<std::string>& names,
                                      const std::optional<Update>& update, bool from_anchor) = 0;
};

#pragma GCC visibility pop

}  // namespace weightpulse
