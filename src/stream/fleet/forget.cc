#include <weightpulse/error.h>

#include "base/crypto.h"
#include "base/text.h"
#include "store/stores.h"
#include "stream/fleet/lineage.h"

namespace weightpulse {

/// Deleting a dead worker's report would not do, since relays write theirs again. So a copy that
/// says "forgotten" outranks it, and the two expire together.
std::vector<std::string> forget(const std::shared_ptr<Store>& store,
                                const std::vector<std::string>& names) {
  const std::vector<Report> reports = read_registry(*store).reports();
  const std::vector<WorkerStatus> workers = workers_of(judge_reports(reports, nullptr));
  for (const std::string& name : names) {
    const auto worker = std::ranges::find(workers, name, &WorkerStatus::name);
    if (worker == workers.end())
      throw NotFound(concat(store->name(), " lists no worker ", quote(name)));
    if (!worker->is_dead) {
      throw Conflict(concat("worker ", quote(name), " has reported in the last ",
                            kLongestSilence.count(), " s; only a dead worker can be forgotten"));
    }
  }
  std::vector<std::string> forgotten;
  for (const WorkerStatus& worker : workers) {
    if (worker.is_dead && (names.empty() || std::ranges::count(names, worker.name) != 0))
      forgotten.push_back(worker.name);
  }
  WorkerRegistry marks;
  for (Report report : reports) {
    if (std::ranges::count(forgotten, report.worker.name) == 0) continue;
    report.is_forgotten = true;
    report.worker.error.clear();
    report.made += 0.0005;  // A worker's next report is at least a millisecond later.
    marks.add(report);
  }
  if (!marks.is_empty())
    store->put(concat(kReportsFolder, "/forgotten-", to_hex(random_bytes(12))),
               BlobView(marks.encode()));
  return forgotten;
}

}  // namespace weightpulse
