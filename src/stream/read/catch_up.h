#pragma once

#include "stream/read/head_tracker.h"

namespace weightpulse {

/// Weights that a stream can bring up to date, in memory or in a folder.
struct Holder {
  /// What they were last proved to be.
  std::optional<Version> believed;
  /// Reads their real digest; empty if there are no usable weights.
  std::function<std::optional<Digest>()> measure;
  /// Decodes and proves the patches against them, changing nothing. Throws BaseMismatch.
  std::function<void(const std::vector<Patch>&)> prepare;
};

/// Notices weights that something keeps altering, which repairs would only hide.
class RepairGuard {
 public:
  /// Reports a repair, and throws BaseMismatch after too many in a row.
  void note_repair(const StreamContext& context, const Version& expected, const std::string& cause);
  void note_clean() { repairs_ = 0; }

 private:
  int repairs_ = 0;
};

/// Throws Conflict for an update that was fetched before another was committed.
[[noreturn]] void throw_stale(const Version& version);

/// Start-up, catch-up and repair. It first trusts `believed`, since preparing proves that anyway,
/// and measures only if it must. `prepare` is not called if the weights are already right.
Synced catch_up(const StreamContext& context, RouteFinder& routes, const Version& wanted,
                const Holder& holder, RepairGuard& guard);

}  // namespace weightpulse
