#pragma once

#include <unistd.h>

#include "base/outage_log.h"
#include "base/task.h"
#include "stream/fleet/worker_registry.h"

namespace weightpulse {

/// Keeps a registry in a store, on a thread of its own, so that nobody waits for that store.
/// Threads may share it. In a forked child it starts again with an empty registry.
class HeartbeatSender {
 public:
  struct Pace {
    Seconds gap;        ///< The least time between two writes.
    Seconds heartbeat;  ///< The most.
  };
  using Edit = std::function<bool(WorkerRegistry&)>;
  /// Runs before each write. It may edit the registry, and returns the key to write that to.
  using Prepare = std::function<std::string(WorkerRegistry&)>;

  HeartbeatSender(std::shared_ptr<Store> store, Pace pace, Warn warn, Prepare prepare);
  HeartbeatSender(const HeartbeatSender&) = delete;
  HeartbeatSender& operator=(const HeartbeatSender&) = delete;
  ~HeartbeatSender() { stop(); }

  /// Calls `change` under the BriefMutex that `prepare` has too. True means that it is worth
  /// sending.
  void edit(const Edit& change);
  WorkerRegistry registry() const;
  /// Lets the thread run, once there is something to send.
  void start();
  /// The clock of whoever reads the registry has shown `time`. If this machine's is behind that,
  /// the reports are dated later, since they would otherwise seem to have expired.
  void note_readers_time(double time);
  /// Waits up to `timeout` until the store has what is worth sending.
  void await_sent(Seconds timeout);
  /// Ends the thread, after a short try at what is unsent.
  void stop();

 private:
  /// With the mutex held.
  void forget_parent();
  void run();

  const std::shared_ptr<Store> store_;
  const Pace pace_;
  const Prepare prepare_;
  OutageLog failures_;

  mutable BriefMutex mutex_;  ///< Guards the rest.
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
