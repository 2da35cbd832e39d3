#pragma once

#include <weightpulse/stream.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// The latest report of a named worker. Of workers that share a name, the furthest behind is shown.
/// Reports that cannot be read, or are past the limit, show as a worker with no version.
struct WorkerStatus {
  std::string name;
  uint64_t sequence = 0;  ///< 0 if the worker's digest matches no version of this stream.
  uint64_t lag = 0;       ///< How many versions the worker is behind.
  double time = 0;        ///< When the worker got that version, by its own clock.
  Seconds pause{0};
  /// Any fault in the report, and the worker's last error since it got that version.
  std::string error = {};
  Seconds silence{0};  ///< Since the last report.
  uint64_t bytes = 0;  ///< What the worker downloaded to get that version.
  /// The worker has ended, or has been silent for 30 s. It is listed for a day, or until `forget`.
  bool is_dead = false;
};

struct StreamStatus {
  struct Step {
    Version version;
    uint64_t bytes = 0;
    bool is_anchor = false;
  };

  Version head;
  Seconds age{0};
  uint64_t dense_bytes = 0;
  std::vector<Step> recent = {};           ///< Up to 32, ending with the head.
  std::vector<WorkerStatus> workers = {};  ///< In natural order of name.
};

/// Throws NotFound if nothing has been published.
StreamStatus status(const std::shared_ptr<Store>& store, const StreamOptions& options = {});

/// Calls `show` every two seconds until interrupted, despite transient errors.
[[noreturn]] void watch_status(const std::shared_ptr<Store>& store, const StreamOptions& options,
                               const std::function<void(const StreamStatus&)>& show);

/// Takes dead workers off the list: those with `names`, or all if there are none. Returns their
/// names. Throws NotFound for a name that is not listed, and Conflict for a worker that is alive.
std::vector<std::string> forget(const std::shared_ptr<Store>& store,
                                const std::vector<std::string>& names = {});

#pragma GCC visibility pop

}  // namespace weightpulse
