#include "stream/fleet/prometheus.h"

#include <iomanip>

#include "base/text.h"

namespace weightpulse {
namespace {

std::string heading(std::string_view name, std::string_view help) {
  return concat("# HELP weightpulse_", name, " ", help, "\n# TYPE weightpulse_", name,
                name.ends_with("_total") ? " counter\n" : " gauge\n");
}

}  // namespace

std::string metric(std::string_view name, uint64_t value, std::string_view help) {
  return concat(heading(name, help), "weightpulse_", name, " ", value, "\n");
}

std::string worker_metric(std::string_view name, const std::vector<WorkerStatus>& workers,
                          const std::function<double(const WorkerStatus&)>& value,
                          std::string_view help) {
  std::string text = workers.empty() ? "" : heading(name, help);
  for (const WorkerStatus& worker : workers) {
    text += concat("weightpulse_", name, "{name=", std::quoted(worker.name), "} ",
                   std::setprecision(15), value(worker), "\n");
  }
  return text;
}

std::string worker_metrics(const std::vector<WorkerStatus>& workers) {
  const auto pause = [](const WorkerStatus& worker) { return worker.pause.count(); };
  std::string text =
      worker_metric("worker_lag", workers, &WorkerStatus::lag,
                    "Versions that a worker is behind.") +
      worker_metric("worker_pause_seconds", workers, pause, "The pause of its last update.") +
      worker_metric("worker_bytes", workers, &WorkerStatus::bytes, "Its last update's download.") +
      worker_metric("worker_dead", workers, &WorkerStatus::is_dead, "Whether it is dead.");
  if (!workers.empty()) text += heading("worker_error", "Whether it has an error, and which.");
  for (const WorkerStatus& worker : workers) {
    text += concat("weightpulse_worker_error{name=", std::quoted(worker.name),
                   ",error=", std::quoted(worker.error), "} ", worker.error.empty() ? 0 : 1, "\n");
  }
  return text;
}

}  // namespace weightpulse
