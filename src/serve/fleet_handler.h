#pragma once

#include <weightpulse/server.h>

#include "serve/head_watcher.h"
#include "serve/http_message.h"
#include "stream/fleet/heartbeat_sender.h"
#include "stream/fleet/lineage.h"

namespace weightpulse {

/// Takes workers' reports, passes them on to the store in batches, and shows them to clients.
class FleetHandler {
 public:
  FleetHandler(const std::shared_ptr<Store>& store, HeadWatcher& watcher,
               const ServerOptions& options);

  ServerReply take_reports(const ServerRequest& request);
  ServerReply serve_reports();
  ServerReply serve_page();
  /// The fleet's metrics, in Prometheus's text format. A relay lists only the workers that report
  /// through that relay, and asks its upstream only about those that seem dead.
  std::string metrics();

 private:
  /// The stream's newest record. Empty if there is no head, or if the head is encrypted or
  /// unreadable.
  std::optional<Record> head();
  bool is_upstream_unavailable();
  /// Runs `read`, and returns whether it finished. Gives up if the store fails, or takes longer
  /// than somebody would wait for a page.
  bool read_briefly(const std::function<void()>& read);
  WorkerRegistry everyone();
  /// The status of each worker in `registry`. Without `may_read`, the store is not read, so only
  /// reports of the newest version have their digest checked.
  std::vector<WorkerStatus> workers_on(const WorkerRegistry& registry,
                                       const std::optional<Record>& newest, bool may_read);

  const StreamContext context_;  ///< Has no signing keys and no secret.
  HeadWatcher& watcher_;
  const bool takes_reports_;
  std::atomic<uint64_t> requests_ = 0;
  std::atomic<uint64_t> arriving_bytes_ = 0;
  Mutex describing_;
  std::optional<StreamStatus> described_;
  HeartbeatSender heartbeats_;
};

}  // namespace weightpulse
