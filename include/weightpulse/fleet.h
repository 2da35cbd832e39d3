#pragma once

#include <weightpulse/stream.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// What a worker with a name last said of itself. Workers that share a name show as the one that is
/// furthest behind. Reports that cannot be read, or are past the limit, show as a worker with no
/// version.
struct WorkerStatus {
  std::string name;
  uint64_t sequence = 0;  ///< 0 if it holds no version of this stream, by its digest.
  uint64_t lag = 0;       ///< How many versions it is behind.
  double time = 0;        ///< When it got that version, by its own clock.
  Seconds pause{0};
  std::string error = {};  ///< Any fault of its report, and its last error since then.
  Seconds silence{0};      ///< Since it was last heard of. After 30 s it is left out.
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

/// Calls `show` every two seconds, through any transient error, until interrupted.
[[noreturn]] void watch_status(const std::shared_ptr<Store>& store, const StreamOptions& options,
                               const std::function<void(const StreamStatus&)>& show);

#pragma GCC visibility pop

}  // namespace weightpulse
