#pragma once

#include <weightpulse/subscriber.h>

#include "stream/fleet/heartbeat_sender.h"

namespace weightpulse {

/// Sends one worker's reports, or does nothing if the worker has no name. Threads may share it. A
/// forked child that goes on to fetch is another worker with the same name.
class Reporter {
 public:
  /// Throws InvalidArgument for a bad name.
  Reporter(const std::shared_ptr<Store>& store, const SubscriberOptions& options);

  /// Call before any report. The weights at `path` outlive this process, so every sync of that path
  /// on one machine reports as the same worker, and no sync reports that the worker has ended.
  void stand_for(const std::filesystem::path& path);
  /// Nothing is sent until a stream has been seen, since a report would create a mistyped folder.
  /// `head_time` is the time of the newest version, by the trainer's clock.
  void note_stream_seen(double head_time);
  /// `digest` is as `reported_digest` gives it.
  void note_version(const std::string& stream, uint64_t sequence, const std::string& digest,
                    Seconds pause, uint64_t bytes);
  void note_no_version() { note_version("", 0, "", {}, 0); }
  /// Runs `work`, and notes any error that it throws.
  void watch(const std::function<void()>& work);
  void start();
  /// Tells the fleet that the worker has ended, until the next `start`.
  void stop();

 private:
  /// Sends the report again if `change` returns true.
  void amend(const std::function<bool()>& change);
  void post(WorkerRegistry& registry);

  const bool is_secret_;
  // The mutex of `heartbeats_` guards the next three members.
  Report report_;
  bool is_on_disk_ = false;
  int process_ = 0;  ///< The id of the process that made the last report.
  std::optional<HeartbeatSender> heartbeats_;
};

}  // namespace weightpulse
