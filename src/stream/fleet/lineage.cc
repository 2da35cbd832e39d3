#include "stream/fleet/lineage.h"

#include <utility>

#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"
#include "stream/log/commit_log.h"

namespace weightpulse {
namespace {

Standing judge_report(const Report& report, const Lineage* lineage) {
  Standing standing = {report.worker};
  standing.worker.silence = Seconds(std::max(0.0, wall_time() - report.heard));
  if (report.is_placeholder()) standing.doubt = std::exchange(standing.worker.error, "");
  const uint64_t claimed = report.worker.sequence;
  if (lineage == nullptr || claimed == 0) return standing;

  const auto known = lineage->digests.find(claimed);
  const bool can_compare = known != lineage->digests.end() && !report.digest.empty();
  if (report.stream != lineage->stream) {
    standing.worker.sequence = 0;
    standing.doubt = "it holds a version of another stream";
  } else if (can_compare ? known->second != report.digest : claimed > lineage->newest) {
    standing.worker.sequence = 0;
    standing.doubt =
        concat("its version ", claimed, " is not the stream's, as after a rollback of the store");
  } else if (can_compare) {
    standing.proved = claimed;
  } else if (report.digest.empty()) {
    standing.doubt = "its report has no digest; upgrade the worker and its relays";
  }
  return standing;
}

/// Drops the dead workers. If all are dead, keeps the last one, unless it is forgotten or belongs
/// to another stream.
void drop_replaced(std::vector<const Report*>& namesakes, const Lineage* lineage) {
  const Report* last = std::ranges::max(
      namesakes, [](const Report* a, const Report* b) { return b->is_later_than(*a); });
  std::erase_if(namesakes, [](const Report* report) { return report->is_dead(); });
  const bool is_foreign =
      lineage != nullptr && !last->stream.empty() && last->stream != lineage->stream;
  if (namesakes.empty() && !last->is_forgotten && !is_foreign) namesakes.push_back(last);
}

Standing judge_name(const std::vector<const Report*>& namesakes, const Lineage* lineage) {
  std::vector<Standing> each;
  each.reserve(namesakes.size());
  for (const Report* report : namesakes) each.push_back(judge_report(*report, lineage));
  Standing least = std::ranges::min(each, {}, [](const Standing& one) {
    return std::tuple(one.proved, one.worker.sequence, one.worker.error.empty());
  });
  const auto joined = [](const std::string& first, const std::string& second) {
    return concat(first, first.empty() || second.empty() ? "" : "; ", second);
  };
  if (each.size() > 1) {
    least.doubt =
        joined(concat(each.size(), " workers share this name, or one was killed in the last ",
                      kLongestSilence.count(), " s"),
               least.doubt);
  }
  least.worker.is_dead = namesakes.front()->is_dead();
  if (least.worker.is_dead)
    least.doubt = joined("it is dead; restart it, or run `weightpulse forget`", least.doubt);
  least.worker.error = joined(least.doubt, least.worker.error);
  return least;
}

}  // namespace

std::string reported_digest(const Keyring& keyring, const Digest& digest) {
  return keyring.encrypts() ? to_hex(keyring.derive("report", digest.bytes)) : digest.hex();
}

std::vector<Record> read_kept_records(const StreamContext& context, const std::string& stream,
                                      const std::vector<uint64_t>& sequences) {
  std::vector<Record> records(sequences.size());
  parallel_for(records.size(), context.store().is_local() ? 1 : MonitoredStore::kConnections,
               [&](size_t i, unsigned /*worker*/) {
                 try {
                   records[i] = read_record(context, stream, sequences[i]);
                 } catch (const Error& error) {
                   if (!is_bad_data(error)) throw;
                 }
               });
  std::erase_if(records, [](const Record& record) { return record.version.sequence == 0; });
  return records;
}

Lineage::Lineage(const Keyring& keyring, const Record& head)
    : stream(head.stream),
      newest(head.version.sequence),
      digests{{newest, reported_digest(keyring, head.version.digest)}} {}

void Lineage::read_digests(const StreamContext& context, const std::vector<Report>& reports,
                           uint64_t first, uint64_t last) {
  std::set<uint64_t> lacking;
  for (const Report& report : reports) {
    const uint64_t sequence = report.worker.sequence;
    if (report.stream == stream && sequence >= first && sequence <= last &&
        !digests.contains(sequence))
      lacking.insert(sequence);
  }
  for (const Record& record : read_kept_records(context, stream, {lacking.begin(), lacking.end()}))
    digests[record.version.sequence] = reported_digest(context.keyring(), record.version.digest);
}

std::vector<Standing> judge_reports(const std::vector<Report>& reports, const Lineage* lineage) {
  std::map<std::string_view, std::vector<const Report*>> by_name;
  for (const Report& report : reports) by_name[report.worker.name].push_back(&report);
  std::vector<Standing> standings;
  uint64_t newest = lineage != nullptr ? lineage->newest : 0;
  for (auto& [name, namesakes] : by_name) {
    drop_replaced(namesakes, lineage);
    if (namesakes.empty()) continue;
    const Standing& standing = standings.emplace_back(judge_name(namesakes, lineage));
    if (lineage == nullptr) newest = std::max(newest, standing.worker.sequence);
  }
  for (Standing& each : standings)
    each.worker.lag = newest - std::min(newest, each.worker.sequence);
  std::ranges::sort(standings, natural_less,
                    [](const Standing& each) { return std::string_view(each.worker.name); });
  return standings;
}

std::vector<WorkerStatus> workers_of(const std::vector<Standing>& standings) {
  std::vector<WorkerStatus> workers;
  workers.reserve(standings.size());
  for (const Standing& standing : standings) workers.push_back(standing.worker);
  return workers;
}

}  // namespace weightpulse
