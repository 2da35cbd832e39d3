#pragma once

#include <weightpulse/fleet.h>

namespace weightpulse {

// Lines in Prometheus's text format. A name that ends in "_total" is a counter.

std::string metric(std::string_view name, uint64_t value, std::string_view help);
/// One series for each worker.
std::string worker_metric(std::string_view name, const std::vector<WorkerStatus>& workers,
                          const std::function<double(const WorkerStatus&)>& value,
                          std::string_view help);
/// What the workers have reported.
std::string worker_metrics(const std::vector<WorkerStatus>& workers);

}  // namespace weightpulse
