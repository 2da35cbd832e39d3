#pragma once

#include <unistd.h>

#include "base/outage_log.h"
#include "base/task.h"
#include "stream/fleet/worker_registry.h"

namespace weightpulse {

/// Keeps writing a registry to a store, on a thread of its own, so that no caller waits for the
/// store. Threads may share a sender. In a forked child it starts again with an empty registry.
class HeartbeatSender {
 public:
  struct Pace {
    Seconds gap;        ///< The least time between two writes.
    Seconds heartbeat;  ///< The most time between two writes.
  };
  using Edit = std::function<bool(WorkerRegistry&)>;
  /// Runs before each write. May edit the registry, and returns the key to write the registry to.
  using Prepare = std::function<std::string(WorkerRegistry&)>;

  HeartbeatSender(std::shared_ptr<Store> store, Pace pace, Warn warn, Prepare prepare);
  HeartbeatSender(const HeartbeatSender&) = delete;
  HeartbeatSender& operator=(const HeartbeatSender&) = delete;
  ~HeartbeatSender() { stop(); }

  /// Calls `change` under the same BriefMutex as `prepare`. `change` returns whether its edit is
  /// worth sending before the next heartbeat.
  void edit(const Edit& change);
  WorkerRegistry registry() const;
  /// Lets the thread run, once there is something to send.
  void start();
  /// Notes that the clock of the registry's reader has shown `time`. If the local clock is behind,
  /// the reports are dated later, since they would otherwise seem to have expired.
  void note_readers_time(double time);
  /// Waits up to `timeout` until every edit that is worth sending has reached the store.
  void await_sent(Seconds timeout);
  /// Ends the thread, after a brief try at sending any unsent edits.
  void stop();

 private:
  /// In a forked child, drops the parent's thread and registry. Call with `mutex_` held.
  void forget_parent();
  void run();

  const std::shared_ptr<Store> store_;
  const Pace pace_;
  const Prepare prepare_;
  OutageLog failures_;

  mutable BriefMutex mutex_;  ///< Guards the members below.
  BriefCondition changed_;
  int process_ = ::getpid();
  WorkerRegistry registry_;
  Seconds lead_{0};
  bool has_news_ = false;
  bool is_sending_ = false;
  bool may_run_ = true;
  std::unique_ptr<Task> task_;
};

}  // namespace weightpulse
