#include "stream/fleet/status.h"

#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {

StreamStatus describe_head(const StreamContext& context, const Record& head) {
  constexpr uint64_t kRecent = 32;
  const uint64_t newest = head.version.sequence;
  std::vector<std::optional<Record>> records(std::min(kRecent, newest));
  records.back() = head;
  parallel_for(records.size() - 1, context.store().is_local() ? 1 : MonitoredStore::kConnections,
               [&](size_t i, unsigned /*worker*/) {
                 try {
                   records[i] = read_record(context, head.stream, newest + 1 - records.size() + i);
                 } catch (const Error& error) {
                   if (!is_bad_data(error)) throw;
                 }
               });
  StreamStatus status = {head.version, Seconds(wall_time() - head.version.time), head.dense_bytes};
  for (const std::optional<Record>& record : records) {
    if (record)
      status.recent.push_back({record->version, record->link.bytes(), record->link.from == 0});
  }
  return status;
}

StreamStatus status(const std::shared_ptr<Store>& store, const StreamOptions& options) {
  const StreamContext context(store, options);
  const Record head = read_head(context);
  StreamStatus result = describe_head(context, head);
  try {
    result.workers = read_board(context.store()).workers(&head);
  } catch (const StoreError& error) {
    context.warn(concat("the workers' reports cannot be read: ", error.what()));
  }
  return result;
}

std::vector<WorkerStatus> read_workers(const StreamContext& context) {
  const std::optional<Bytes> sealed = get_sealed(context, key_names::kHead);
  if (!sealed) return {};
  const Record head = open_head(context, *sealed);
  return read_board(context.store(), true).workers(&head);
}

bool have_reached(const std::vector<WorkerStatus>& workers, uint64_t sequence,
                  std::optional<uint64_t> count) {
  const auto current = std::ranges::count_if(
      workers, [&](const WorkerStatus& worker) { return worker.sequence >= sequence; });
  return static_cast<uint64_t>(current) >= count.value_or(std::max<size_t>(1, workers.size()));
}

}  // namespace weightpulse
