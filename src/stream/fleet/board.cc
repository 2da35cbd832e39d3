#include "stream/fleet/board.h"

#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"
#include "store/monitor.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr size_t kMaxLineBytes = 1200;

bool has_expired(const Report& report, double now) {
  return !(std::abs(now - report.heard) <= kReportExpiry.count());
}

json parse_line(std::string_view line) {
  if (line.size() > kMaxLineBytes) throw CorruptData("a report is too long");
  return json::parse(line);
}

Report read_report(const json& in) {
  const Report report = {{.name = in.at("name"),
                          .sequence = in.at("sequence"),
                          .time = in.at("time"),
                          .pause = Seconds(in.at("pause").get<double>()),
                          .error = in.value("error", "")},
                         in.value("stream", ""),
                         in.at("made"),
                         in.at("heard")};
  const WorkerStatus& worker = report.worker;
  if (!is_worker_name(worker.name) || !in.at("sequence").is_number_unsigned() ||
      worker.error.size() > kMaxWorkerErrorBytes || printable(worker.error) != worker.error ||
      report.stream.size() > 64 || !from_hex(report.stream))
    throw CorruptData("a report is malformed");
  return report;
}

/// A report that lands just before this is lost, and is sent again with the next heartbeat.
void tidy_away(Store& store, const std::string& key) {
  try {
    store.remove(key);
  } catch (const Error& error) {
    // Not every publisher may delete, least of all what another user wrote.
    if (error.kind() != ErrorKind::kStoreError && error.kind() != ErrorKind::kIoError) throw;
  }
}

}  // namespace

bool is_worker_name(std::string_view name) {
  return !name.empty() && name.size() <= kMaxWorkerNameBytes && printable(name) == name;
}

bool Board::add(const Report& report) {
  const double now = wall_time();
  const auto found = reports_.find(report.worker.name);
  if (has_expired(report, now)) return false;
  if (found == reports_.end())
    return reports_.size() < kMaxWorkers && reports_.emplace(report.worker.name, report).second;
  const bool was_gone = has_expired(found->second, now);
  if (!was_gone && found->second.made >= report.made) return false;
  const Report old = std::exchange(found->second, report);
  return was_gone || old.worker.sequence != report.worker.sequence || old.stream != report.stream ||
         old.worker.error != report.worker.error;
}

bool Board::add(const Board& other) {
  if (reports_.size() + other.reports_.size() > kMaxWorkers) expire();
  bool is_news = false;
  for (const auto& [name, report] : other.reports_) is_news |= add(report);
  return is_news;
}

void Board::expire() {
  std::erase_if(reports_,
                [now = wall_time()](const auto& entry) { return has_expired(entry.second, now); });
}

Bytes Board::encode() const {
  std::string text = json({{"kind", "reports"}, {"time", wall_time()}}).dump();
  for (const auto& [name, report] : reports_) {
    json out = {{"name", name},
                {"stream", report.stream},
                {"sequence", report.worker.sequence},
                {"time", report.worker.time},
                {"pause", report.worker.pause.count()},
                {"made", report.made},
                {"heard", report.heard}};
    if (!report.worker.error.empty()) out["error"] = report.worker.error;
    text += "\n" + out.dump();
  }
  return {text.begin(), text.end()};
}

Board Board::decode(ByteView bytes, bool was_just_sent) {
  if (bytes.size() > kMaxBoardBytes ||
      static_cast<size_t>(std::ranges::count(bytes, '\n')) > kMaxWorkers)
    throw CorruptData("there are too many reports");
  try {
    const std::vector<std::string_view> lines = split(trim(as_text(bytes)), '\n');
    const json first = parse_line(lines.front());
    if (first.at("kind") != "reports") throw CorruptData("these are not reports");
    const double now = wall_time();
    const double shift = was_just_sent ? now - first.at("time").get<double>() : 0;
    Board board;
    for (const std::string_view line : std::span(lines).subspan(1)) {
      Report report = read_report(parse_line(line));
      report.heard += shift;
      board.add(report);
    }
    return board;
  } catch (const json::exception& error) {
    throw CorruptData(concat("a report is malformed (JSON error ", error.id, ")"));
  }
}

std::vector<WorkerStatus> Board::workers(const Record* head) const {
  const double now = wall_time();
  uint64_t newest = head != nullptr ? head->version.sequence : 0;
  std::vector<WorkerStatus> workers;
  for (const auto& [name, report] : reports_) {
    if (has_expired(report, now)) continue;
    WorkerStatus& worker = workers.emplace_back(report.worker);
    // A version of another stream is none of this one.
    if (head != nullptr && report.stream != head->stream) worker.sequence = 0;
    if (head == nullptr) newest = std::max(newest, worker.sequence);
    worker.silence = Seconds(std::max(0.0, now - report.heard));
  }
  for (WorkerStatus& worker : workers) worker.lag = newest - std::min(newest, worker.sequence);
  std::ranges::sort(workers, natural_less, &WorkerStatus::name);
  return workers;
}

Board read_board(Store& store, bool tidies) {
  std::vector<std::string> keys = store.list(kReportsFolder);
  keys.resize(std::min(keys.size(), 2 * kMaxWorkers));
  Board board;
  std::mutex mutex;
  const unsigned connections = store.is_local() ? 1 : MonitoredStore::kConnections;
  parallel_for(keys.size(), connections, [&](size_t i, unsigned /*worker*/) {
    Board some;
    try {
      const std::optional<Bytes> bytes = store.get(keys[i], {.length = kMaxBoardBytes});
      if (!bytes) return;
      some = Board::decode(*bytes, keys[i] == kAllReportsKey);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorruptData && error.kind() != ErrorKind::kInvalidArgument)
        throw;
      return;
    }
    if (tidies && some.is_empty() && keys[i] != kAllReportsKey) tidy_away(store, keys[i]);
    const std::scoped_lock lock(mutex);
    board.add(some);
  });
  return board;
}

}  // namespace weightpulse
