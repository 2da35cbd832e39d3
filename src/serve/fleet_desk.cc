#include "serve/fleet_desk.h"

#include <cmath>

#include "base/clock.h"
#include "base/text.h"
#include "serve/status_page.h"
#include "stream/fleet/status.h"

namespace weightpulse {
namespace {

constexpr Courier::Pace kNearPace = {Seconds(0.05), Seconds(2)};
constexpr Courier::Pace kRelayPace = {Seconds(0.2), Seconds(2)};
constexpr uint64_t kMaxArrivingBytes = 8 * kMaxBoardBytes;

std::string as_label(std::string_view name) {
  std::string out;
  for (const char c : name) out += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return out;
}

}  // namespace

FleetDesk::FleetDesk(const std::shared_ptr<Store>& store, HeadWatcher& watcher,
                     const ServerOptions& options)
    : context_(store, {}),
      watcher_(watcher),
      takes_reports_(options.reports),
      courier_(store, store->is_local() ? kNearPace : kRelayPace, options.warn,
               [key = concat(kReportsFolder, "/server-", to_hex(random_bytes(12)))](
                   Board& /*board*/) { return key; }) {}

void FleetDesk::take_reports(Exchange& exchange) {
  ++requests_;
  const uint64_t size = parse_number(exchange.header("Content-Length")).value_or(UINT64_MAX);
  const auto refuse = [&](int status, std::string_view why) {
    exchange.close_after();
    exchange.reply_text(status, concat(why, "\n"));
  };
  if (!takes_reports_) return refuse(405, "this server takes no reports");
  if (size > kMaxBoardBytes) return refuse(413, "reports need a length, of at most 6 MiB");
  const auto leave = [size](FleetDesk* desk) { desk->arriving_bytes_ -= size; };
  const std::unique_ptr<FleetDesk, decltype(leave)> arriving(this, leave);
  if (arriving_bytes_.fetch_add(size) + size > kMaxArrivingBytes)
    return refuse(503, "too many reports at once");
  try {
    const Board arrived = Board::decode(exchange.read_body(size), true);
    courier_.edit([&](Board& board) { return board.add(arrived); });
    exchange.reply_text(200, "ok\n");
  } catch (const CorruptData& error) {
    refuse(400, error.what());
  }
}

bool FleetDesk::is_upstream_away() {
  return !context_.store().is_local() && !watcher_.is_store_up();
}

bool FleetDesk::read_briefly(const std::function<void()>& read) {
  if (is_upstream_away()) return false;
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

Board FleetDesk::everyone() {
  Board board = courier_.board();
  if (takes_reports_ && !read_briefly([&] { board.add(read_board(context_.store())); }))
    board.add(
        Report::placeholder(kReportsFolder, "the server cannot read the reports in its store"));
  return board;
}

std::vector<WorkerStatus> FleetDesk::workers_on(const Board& board,
                                                const std::optional<Record>& newest,
                                                bool may_read) {
  const std::vector<Report> reports = board.reports();
  if (!newest) return workers_of(judge_reports(reports, nullptr));
  Lineage lineage(context_.keyring(), *newest);
  if (may_read) read_briefly([&] { lineage.read_digests(context_, reports); });
  return workers_of(judge_reports(reports, &lineage));
}

std::optional<Record> FleetDesk::head() {
  try {
    const std::optional<Bytes> sealed = watcher_.last();
    return sealed ? std::optional(open_head(context_, *sealed)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void FleetDesk::serve_reports(Exchange& exchange) {
  exchange.reply_text(200, as_text(everyone().encode()));
}

void FleetDesk::serve_page(Exchange& exchange) {
  const std::optional<Record> newest = head();
  StreamStatus status;
  if (newest) {
    status = {newest->version, {}, newest->dense_bytes};
    const auto lock = describing_.acquire();
    if (!described_ || described_->head != newest->version)
      read_briefly([&] { described_ = describe_head(context_, *newest); });
    if (described_) status.recent = described_->recent;
    status.age = Seconds(wall_time() - newest->version.time);
  }
  status.workers = workers_on(everyone(), newest, true);
  const std::string_view notice =
      is_upstream_away() ? "The store is not answering, so this may be out of date."
      : newest           ? ""
      : watcher_.last() ? "This server cannot read the stream, as when it is encrypted. Lags count "
                          "from the furthest worker."
                        : "Nothing has been published.";
  exchange.reply(200, as_bytes(status_page(status, notice)),
                 "Content-Type: text/html; charset=utf-8\r\nCache-Control: no-store\r\n");
}

std::string FleetDesk::metrics() {
  const std::optional<Record> newest = head();
  const bool is_local = context_.store().is_local();
  const std::vector<WorkerStatus> workers =
      workers_on(is_local ? everyone() : courier_.board(), newest, is_local);
  std::string text = metric("report_requests_total", requests_, "Requests that brought reports.") +
                     metric("workers", workers.size(), "Workers that report.");
  if (newest) {
    const double age = std::max(0.0, wall_time() - newest->version.time);
    text += metric("head_sequence", newest->version.sequence, "The newest version.") +
            metric("head_age_seconds", std::lround(age), "Since that was committed.");
  }
  if (!workers.empty()) text += metric_heading("worker_lag", "Versions that a worker is behind.");
  for (const WorkerStatus& worker : workers)
    text +=
        concat("weightpulse_worker_lag{name=\"", as_label(worker.name), "\"} ", worker.lag, "\n");
  return text;
}

}  // namespace weightpulse
