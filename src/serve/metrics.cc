#include "serve/metrics.h"

#include "stream/fleet/prometheus.h"

namespace weightpulse {

std::string Metrics::render(bool upstream_up) const {
  std::string text;
  const auto add = [&](std::string_view name, uint64_t value, std::string_view help) {
    text += metric(name, value, help);
  };
  add("requests_total", requests, "Requests received.");
  add("refused_total", refused,
      "Requests without the right token, or past the limit on connections.");
  add("sent_bytes_total", sent_bytes, "Bytes of the stream sent.");
  add("waiting_subscribers", waiting, "Long polls now open.");
  add("head_changes_total", head_changes, "New heads seen.");
  add("upstream_up", upstream_up ? 1 : 0, "Whether the store is answering.");
  add("upstream_reads_total", upstream_reads, "Chunks of objects fetched from upstream.");
  add("upstream_bytes_total", upstream_bytes, "Bytes in those chunks.");
  add("upstream_errors_total", upstream_errors, "Reads of the store that failed.");
  add("cache_hits_total", cache_hits, "Chunks served from the cache.");
  add("cache_bytes", cache_bytes, "Bytes in the cache.");
  return text;
}

}  // namespace weightpulse
