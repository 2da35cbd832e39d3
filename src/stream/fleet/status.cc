#include "stream/fleet/status.h"

#include <numeric>

#include "base/clock.h"
#include "base/text.h"

namespace weightpulse {

StreamStatus describe_head(const StreamContext& context, const Record& head) {
  constexpr uint64_t kRecent = 32;
  const uint64_t newest = head.version.sequence;
  std::vector<uint64_t> earlier(std::min(kRecent, newest) - 1);
  std::iota(earlier.begin(), earlier.end(), newest - earlier.size());
  std::vector<Record> records = read_kept_records(context, head.stream, earlier);
  records.push_back(head);
  StreamStatus status = {head.version, Seconds(wall_time() - head.version.time), head.dense_bytes};
  for (const Record& record : records)
    status.recent.push_back(
        {record.version, record.link.bytes(), record.link.is_anchor() || record.has_late_anchor()});
  return status;
}

StreamStatus status(const std::shared_ptr<Store>& store, const StreamOptions& options) {
  const StreamContext context(store, options);
  const Record head = read_head(context);
  StreamStatus result = describe_head(context, head);
  std::vector<Report> reports;
  try {
    reports = read_registry(context.store()).reports();
  } catch (const StoreError& error) {
    reports = {
        Report::placeholder(kReportsFolder, concat("the reports cannot be read: ", error.what()))};
  }
  Lineage lineage(context.keyring(), head);
  lineage.read_digests(context, reports);
  result.workers = workers_of(judge_reports(reports, &lineage));
  return result;
}

}  // namespace weightpulse
