#include "stream/fleet/worker_registry.h"

#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"
#include "store/monitor.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr size_t kMaxLineBytes = 1200;
constexpr std::string_view kPlaceholderId = "00";
constexpr std::string_view kOverflowName = "(other workers)";

bool has_expired(const Report& report, double now) {
  const Seconds life = report.is_placeholder() ? kLongestSilence : kReportExpiry;
  return !(std::abs(now - report.heard) <= life.count());
}

json parse_line(std::string_view line) {
  if (line.size() > kMaxLineBytes) throw CorruptData("a report is too long");
  return json::parse(line);
}

bool is_hex(const std::string& text, size_t max_bytes) {
  return text.size() <= 2 * max_bytes && from_hex(text);
}

Report read_report(const json& in) {
  // Converting a float that is out of range would be undefined.
  const json bytes = in.value("bytes", json(0U));
  if (!in.at("sequence").is_number_unsigned() || !bytes.is_number_unsigned())
    throw CorruptData("a report is malformed");
  const Report report = {{.name = in.at("name"),
                          .sequence = in.at("sequence"),
                          .time = in.at("time"),
                          .pause = Seconds(in.at("pause").get<double>()),
                          .error = in.value("error", ""),
                          .bytes = bytes},
                         in.value("stream", ""),
                         in.at("made"),
                         in.at("heard"),
                         in.value("id", ""),
                         in.value("digest", ""),
                         in.value("ended", false),
                         in.value("forgotten", false)};
  const WorkerStatus& worker = report.worker;
  if (!is_worker_name(worker.name) || worker.error.size() > kMaxWorkerErrorBytes ||
      printable(worker.error) != worker.error || !is_hex(report.stream, 32) ||
      !is_hex(report.id, kWorkerIdBytes) || !is_hex(report.digest, 32))
    throw CorruptData("a report is malformed");
  return report;
}

std::string write_report(const Report& report) {
  json out = {{"name", report.worker.name},
              {"stream", report.stream},
              {"sequence", report.worker.sequence},
              {"time", report.worker.time},
              {"pause", report.worker.pause.count()},
              {"made", report.made},
              {"heard", report.heard}};
  if (!report.worker.error.empty()) out["error"] = report.worker.error;
  if (!report.id.empty()) out["id"] = report.id;
  if (!report.digest.empty()) out["digest"] = report.digest;
  if (report.has_ended) out["ended"] = true;
  if (report.is_forgotten) out["forgotten"] = true;
  if (report.worker.bytes != 0) out["bytes"] = report.worker.bytes;
  // An error that is all escapes leaves no room for both of the last two fields.
  if (out.dump().size() > kMaxLineBytes) out.erase("bytes");
  return out.dump();
}

/// At most `limit` bytes of printable text.
std::string shortened(std::string_view text, size_t limit) {
  std::string start = printable(text).substr(0, limit);
  while (!is_utf8(start)) start.pop_back();
  return start;
}

/// Empty if the key is not for reports. A key that cannot be read gives a placeholder, since the
/// key may belong to a worker that is behind.
std::optional<WorkerRegistry> read_key(Store& store, const std::string& key) {
  const bool is_from_server = key == kAllReportsKey;
  // A server passes `cause` on to its readers, so it must not quote the store's messages or paths.
  std::string cause = "it is forbidden, or has just been deleted";
  try {
    if (const std::optional<Bytes> bytes = store.get(key, {.length = kMaxRegistryBytes}))
      return WorkerRegistry::decode(*bytes, is_from_server);
    if (is_from_server) return std::nullopt;
  } catch (const Error& error) {
    check_interrupt();
    const ErrorKind kind = error.kind();
    if (kind == ErrorKind::kInvalidArgument) return std::nullopt;
    if (kind == ErrorKind::kCancelled || (is_from_server && kind == ErrorKind::kStoreError)) throw;
    cause = to_string(kind);
  }
  WorkerRegistry registry;
  registry.add(Report::placeholder(
      key, concat("this report cannot be read (", cause, "); make it readable, or delete it")));
  return registry;
}

/// A report that lands just before the deletion is lost, and is sent again with the next heartbeat.
void tidy_away(Store& store, const std::string& key) {
  try {
    store.remove(key);
  } catch (const Error& error) {
    // Not every publisher may delete, least of all what another user wrote.
    if (error.kind() != ErrorKind::kStoreError && error.kind() != ErrorKind::kIoError) throw;
  }
}

}  // namespace

Report Report::placeholder(std::string_view name, std::string_view why) {
  return {.worker = {.name = shortened(name, kMaxWorkerNameBytes), .error = as_worker_error(why)},
          .made = wall_time(),
          .heard = wall_time(),
          .id = std::string(kPlaceholderId)};
}

bool Report::is_placeholder() const { return id == kPlaceholderId; }
bool Report::is_overflow() const { return is_placeholder() && worker.name == kOverflowName; }
bool Report::is_silent() const { return std::abs(wall_time() - heard) > kLongestSilence.count(); }
bool Report::is_later_than(const Report& other) const {
  return std::tie(heard, made) > std::tie(other.heard, other.made);
}

std::string as_worker_error(std::string_view message) {
  return shortened(message, kMaxWorkerErrorBytes);
}

bool is_worker_name(std::string_view name) {
  return !name.empty() && name.size() <= kMaxWorkerNameBytes && printable(name) == name;
}

bool WorkerRegistry::add(const Report& report) {
  const double now = wall_time();
  if (has_expired(report, now)) return false;
  if (report.is_overflow()) return note_overflow(report.heard);
  const std::pair key(report.worker.name, report.id);
  const auto found = reports_.find(key);
  if (found == reports_.end()) {
    if (reports_.size() == kMaxWorkers) {
      if (report.is_silent()) return false;
      if (!drop_a_silent_report()) return note_overflow(report.heard);
    }
    reports_.emplace(key, report);
    return true;
  }
  // A worker that comes back may have had its clock set back.
  const bool was_gone = found->second.is_silent() && !report.is_silent();
  if (!was_gone && found->second.made >= report.made) return false;
  const Report old = std::exchange(found->second, report);
  const auto news_in = [](const Report& one) {
    return std::tie(one.stream, one.worker.sequence, one.digest, one.worker.error, one.has_ended,
                    one.is_forgotten);
  };
  return was_gone || news_in(old) != news_in(report);
}

bool WorkerRegistry::drop_a_silent_report() {
  const auto oldest =
      std::ranges::min_element(reports_, {}, [](const auto& entry) { return entry.second.heard; });
  if (!oldest->second.is_silent()) return false;
  reports_.erase(oldest);
  return true;
}

bool WorkerRegistry::outdates(const Report& report) const {
  if (!report.is_silent()) return false;
  const std::string& name = report.worker.name;
  for (auto other = reports_.lower_bound({name, ""});
       other != reports_.end() && other->first.first == name; ++other) {
    if (other->second.is_later_than(report)) return true;
  }
  return false;
}

/// The placeholder expires when the last report that it stands for would have.
bool WorkerRegistry::note_overflow(double heard) {
  const bool is_news = !overflow_ || has_expired(*overflow_, wall_time());
  if (is_news) {
    overflow_ = Report::placeholder(kOverflowName,
                                    concat("more workers report than the limit of ", kMaxWorkers));
  }
  overflow_->heard = is_news ? heard : std::max(overflow_->heard, heard);
  return is_news;
}

bool WorkerRegistry::add(const WorkerRegistry& other) {
  if (reports_.size() + other.reports_.size() > kMaxWorkers) expire();
  bool is_news = other.overflow_ && add(*other.overflow_);
  for (const auto& [key, report] : other.reports_) is_news |= add(report);
  return is_news;
}

void WorkerRegistry::expire() {
  const double now = wall_time();
  std::erase_if(reports_, [&](const auto& entry) {
    return has_expired(entry.second, now) || outdates(entry.second);
  });
  if (overflow_ && has_expired(*overflow_, now)) overflow_.reset();
}

std::vector<Report> WorkerRegistry::reports() const {
  const double now = wall_time();
  std::vector<Report> current;
  if (overflow_ && !has_expired(*overflow_, now)) current.push_back(*overflow_);
  for (const auto& [key, report] : reports_) {
    // Readers refuse more than kMaxWorkers reports, so the placeholder displaces one worker.
    if (current.size() < kMaxWorkers && !has_expired(report, now) && !outdates(report))
      current.push_back(report);
  }
  return current;
}

Bytes WorkerRegistry::encode(Seconds lead) const {
  std::string text = json({{"kind", "reports"}, {"time", wall_time() + lead.count()}}).dump();
  for (Report& report : reports()) {
    report.heard += lead.count();
    text += "\n" + write_report(report);
  }
  return {text.begin(), text.end()};
}

WorkerRegistry WorkerRegistry::decode(ByteView bytes, bool was_just_sent) {
  if (bytes.size() > kMaxRegistryBytes ||
      static_cast<size_t>(std::ranges::count(bytes, '\n')) > kMaxWorkers)
    throw CorruptData("there are too many reports");
  try {
    const std::vector<std::string_view> lines = split(trim(as_text(bytes)), '\n');
    const json first = parse_line(lines.front());
    if (first.at("kind") != "reports") throw CorruptData("these are not reports");
    const double now = wall_time();
    const double shift = was_just_sent ? now - first.at("time").get<double>() : 0;
    WorkerRegistry registry;
    for (const std::string_view line : std::span(lines).subspan(1)) {
      Report report = read_report(parse_line(line));
      report.heard += shift;
      if (report.heard > now + kLongestSilence.count() && !report.is_placeholder()) {
        std::string& error = report.worker.error;
        error = as_worker_error(concat("its report is dated ahead, so a clock is wrong",
                                       error.empty() ? "" : "; ", error));
      }
      report.heard = std::min(report.heard, now);
      registry.add(report);
    }
    return registry;
  } catch (const json::exception& error) {
    throw CorruptData(concat("a report is malformed (JSON error ", error.id, ")"));
  }
}

WorkerRegistry read_registry(Store& store, bool tidies) {
  const std::vector<std::string> keys = store.list(kReportsFolder);
  WorkerRegistry registry;
  std::map<std::string, std::vector<Report>> silent_keys;
  std::mutex mutex;
  const unsigned connections = store.is_local() ? 1 : MonitoredStore::kConnections;
  parallel_for(keys.size(), connections, [&](size_t i, unsigned /*worker*/) {
    const std::optional<WorkerRegistry> some = read_key(store, keys[i]);
    if (!some) return;
    const std::scoped_lock lock(mutex);
    registry.add(*some);
    if (!tidies || keys[i] == kAllReportsKey) return;
    std::vector<Report> reports = some->reports();
    if (std::ranges::all_of(reports, &Report::is_silent)) silent_keys[keys[i]] = std::move(reports);
  });
  std::vector<std::string> useless;
  for (const auto& [key, reports] : silent_keys) {
    if (std::ranges::all_of(reports, std::bind_front(&WorkerRegistry::outdates, &registry)))
      useless.push_back(key);
  }
  parallel_for(useless.size(), connections,
               [&](size_t i, unsigned /*worker*/) { tidy_away(store, useless[i]); });
  return registry;
}

}  // namespace weightpulse
