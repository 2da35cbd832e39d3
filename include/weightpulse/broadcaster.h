#pragma once

#include <weightpulse/group.h>
#include <weightpulse/patch.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct Broadcast {
  Digest digest;
  uint64_t bytes = 0;              ///< The size of the patch that every rank was sent.
  std::vector<unsigned> repaired;  ///< The ranks that were sent an anchor as well.
};

/// Keeps every rank's weights equal to the source rank's, with no store. The source rank holds a
/// snapshot. No rank writes until all have proved the result, and a failure on one rank is thrown
/// on all ranks.
class Broadcaster {
 public:
  /// Called on every rank. Copies the source rank's `bytes` into the `bytes` of each of the
  /// `receivers`. On the remaining ranks, `bytes` is empty.
  using Transfer =
      std::function<void(MutableByteView bytes, const std::vector<unsigned>& receivers)>;

  /// `diff_on_device` is as in PublisherOptions.
  Broadcaster(std::shared_ptr<Group> group, unsigned source, Transfer transfer,
              bool diff_on_device = false);
  Broadcaster(Broadcaster&&) noexcept;
  Broadcaster& operator=(Broadcaster&&) noexcept;
  ~Broadcaster();

  /// For each step, the source calls `send` and every other rank `receive`.
  Broadcast send(const Weights& weights, const DiffOptions& options = {});
  Broadcast receive(const MutableWeights& weights, const Execution& execution = {});

 private:
  class Impl;
  friend struct Internal;
  std::unique_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
