#pragma once

#include <weightpulse/server.h>

#include "serve/head_watcher.h"
#include "serve/http_message.h"
#include "stream/fleet/heartbeat_sender.h"
#include "stream/fleet/lineage.h"

namespace weightpulse {

/// A server's dealings with the fleet: it takes reports, passes them on in batches, and shows them.
class FleetHandler {
 public:
  FleetHandler(const std::shared_ptr<Store>& store, HeadWatcher& watcher,
               const ServerOptions& options);

  ServerReply take_reports(const ServerRequest& request);
  ServerReply serve_reports();
  ServerReply serve_page();
  /// In Prometheus's text format. It never waits for an upstream, so a relay tells only of the
  /// workers behind it.
  std::string metrics();

 private:
  /// Empty if there is none, or it is encrypted.
  std::optional<Record> head();
  bool is_upstream_away();
  /// Gives up if the store fails, or takes longer than somebody would wait for a page.
  /// Returns whether `read` came to its end.
  bool read_briefly(const std::function<void()>& read);
  WorkerRegistry everyone();
  /// Unless it `may_read` the store, only the digest of the newest version is checked.
  std::vector<WorkerStatus> workers_on(const WorkerRegistry& registry,
                                       const std::optional<Record>& newest, bool may_read);

  const StreamContext context_;  ///< With no keys.
  HeadWatcher& watcher_;
  const bool takes_reports_;
  std::atomic<uint64_t> requests_ = 0;
  std::atomic<uint64_t> arriving_bytes_ = 0;
  Mutex describing_;
  std::optional<StreamStatus> described_;
  HeartbeatSender heartbeats_;
};

}  // namespace weightpulse
