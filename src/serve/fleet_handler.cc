#include "serve/fleet_handler.h"

#include <cmath>

#include "base/clock.h"
#include "base/text.h"
#include "serve/status_page.h"
#include "stream/fleet/prometheus.h"
#include "stream/fleet/status.h"
#include "stream/log/tags.h"

namespace weightpulse {
namespace {

constexpr HeartbeatSender::Pace kNearPace = {Seconds(0.05), Seconds(2)};
constexpr HeartbeatSender::Pace kRelayPace = {Seconds(0.2), Seconds(2)};
constexpr uint64_t kMaxArrivingBytes = 8 * kMaxRegistryBytes;

}  // namespace

FleetHandler::FleetHandler(const std::shared_ptr<Store>& store, HeadWatcher& watcher,
                           const ServerOptions& options)
    : context_(store, {}),
      watcher_(watcher),
      takes_reports_(options.reports),
      heartbeats_(store, store->is_local() ? kNearPace : kRelayPace, options.warn,
                  [key = concat(kReportsFolder, "/server-", to_hex(random_bytes(12)))](
                      WorkerRegistry& /*registry*/) { return key; }) {}

ServerReply FleetHandler::take_reports(const ServerRequest& request) {
  ++requests_;
  const uint64_t size = parse_number(request.header("Content-Length")).value_or(UINT64_MAX);
  if (!takes_reports_) return ServerReply::refusal(405, "this server takes no reports\n");
  if (size > kMaxRegistryBytes || !request.header("Transfer-Encoding").empty())
    return ServerReply::refusal(413, "reports need a length, of at most 6 MiB\n");
  const std::shared_ptr<void> room(this, [this, size](void*) { arriving_bytes_ -= size; });
  if (arriving_bytes_.fetch_add(size) + size > kMaxArrivingBytes)
    return ServerReply::refusal(503, "too many reports at once\n");
  return {.after_body = [this, room](ByteView body) {
    try {
      const WorkerRegistry arrived = WorkerRegistry::decode(body, true);
      heartbeats_.edit([&](WorkerRegistry& registry) { return registry.add(arrived); });
      return ServerReply::of_text(200, "ok\n");
    } catch (const CorruptData& error) {
      return ServerReply::refusal(400, concat(error.what(), "\n"));
    }
  }};
}

bool FleetHandler::is_upstream_unavailable() {
  return !context_.store().is_local() && !watcher_.is_store_up();
}

bool FleetHandler::read_briefly(const std::function<void()>& read) {
  if (is_upstream_unavailable()) return false;
  try {
    const InterruptScope scope([outer = interrupt_check(), deadline = deadline_after(Seconds(5))] {
      if (outer) outer();
      if (Clock::now() > deadline) throw StoreError("it takes too long");
    });
    read();
    return true;
  } catch (const Error&) {
    check_interrupt();
    return false;
  }
}

WorkerRegistry FleetHandler::everyone() {
  WorkerRegistry registry = heartbeats_.registry();
  if (takes_reports_ && !read_briefly([&] { registry.add(read_registry(context_.store())); }))
    registry.add(
        Report::placeholder(kReportsFolder, "the server cannot read the reports in its store"));
  return registry;
}

std::vector<WorkerStatus> FleetHandler::workers_on(const WorkerRegistry& registry,
                                                   const std::optional<Record>& newest,
                                                   bool may_read) {
  const std::vector<Report> reports = registry.reports();
  if (!newest) return workers_of(judge_reports(reports, nullptr));
  Lineage lineage(context_.keyring(), *newest);
  if (may_read) read_briefly([&] { lineage.read_digests(context_, reports); });
  return workers_of(judge_reports(reports, &lineage));
}

std::optional<Record> FleetHandler::head() {
  try {
    const std::optional<Bytes> sealed = watcher_.last();
    return sealed ? std::optional(open_head(context_, *sealed)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

ServerReply FleetHandler::serve_reports() {
  return ServerReply::of_text(200, as_text(everyone().encode()));
}

ServerReply FleetHandler::serve_page() {
  const std::optional<Record> newest = head();
  // The rest of the store's name may be a path or a bucket, which is not the client's business.
  std::string name = context_.store().name();
  name.erase(name.find_last_not_of('/') + 1);
  StreamIdentity stream = {name.substr(name.rfind('/') + 1)};
  StreamStatus status;
  if (newest) {
    stream.id = newest->stream;
    read_briefly([&] {
      for (const Record& tag : read_tags(context_, newest->stream, false))
        stream.tags[tag.tag] = tag.version;
    });
    status = {newest->version, {}, newest->dense_bytes};
    const auto lock = describing_.acquire();
    if (!described_ || described_->head != newest->version)
      read_briefly([&] { described_ = describe_head(context_, *newest); });
    if (described_) status.recent = described_->recent;
    status.age = Seconds(wall_time() - newest->version.time);
  }
  status.workers = workers_on(everyone(), newest, true);
  const std::string_view notice =
      is_upstream_unavailable() ? "The store is not answering, so this may be out of date."
      : newest                  ? ""
      : watcher_.last() ? "This server cannot read the stream, as when it is encrypted. Lags count "
                          "from the furthest worker."
                        : "Nothing has been published.";
  return ServerReply::of_text(200, status_page(stream, status, notice),
                              {{"Content-Type", "text/html; charset=utf-8"}});
}

std::string FleetHandler::metrics() {
  const std::optional<Record> newest = head();
  const bool is_local = context_.store().is_local();
  std::vector<WorkerStatus> workers =
      workers_on(is_local ? everyone() : heartbeats_.registry(), newest, is_local);
  if (!is_local && std::ranges::any_of(workers, &WorkerStatus::is_dead)) {
    // Only the store knows whether a worker is forgotten, or now reports by another way.
    std::set<std::string> dead;
    for (const WorkerStatus& worker : workers_on(everyone(), newest, false)) {
      if (worker.is_dead) dead.insert(worker.name);
    }
    std::erase_if(workers, [&](const WorkerStatus& worker) {
      return worker.is_dead && !dead.contains(worker.name);
    });
  }
  const auto alive = std::ranges::count(workers, false, &WorkerStatus::is_dead);
  std::string text = metric("report_requests_total", requests_, "Requests that brought reports.") +
                     metric("workers", alive, "Workers that report.");
  if (newest) {
    const double age = std::max(0.0, wall_time() - newest->version.time);
    text += metric("head_sequence", newest->version.sequence, "The newest version.") +
            metric("head_age_seconds", std::lround(age), "Since that was committed.");
  }
  return text + worker_metrics(workers);
}

}  // namespace weightpulse
