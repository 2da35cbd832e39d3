#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace weightpulse {

/// Lines in Prometheus's text format. A name that ends in "_total" is a counter.
std::string metric_heading(std::string_view name, std::string_view help);
std::string metric(std::string_view name, uint64_t value, std::string_view help);

struct Metrics {
  std::atomic<uint64_t> requests = 0;
  std::atomic<uint64_t> refused = 0;
  std::atomic<uint64_t> sent_bytes = 0;
  std::atomic<uint64_t> waiting = 0;
  std::atomic<uint64_t> head_changes = 0;
  std::atomic<uint64_t> upstream_reads = 0;
  std::atomic<uint64_t> upstream_bytes = 0;
  std::atomic<uint64_t> upstream_errors = 0;
  std::atomic<uint64_t> cache_hits = 0;
  std::atomic<uint64_t> cache_bytes = 0;

  /// In Prometheus's text format.
  std::string render(bool upstream_up) const;
};

}  // namespace weightpulse
