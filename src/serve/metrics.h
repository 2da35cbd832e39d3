#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace weightpulse {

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
