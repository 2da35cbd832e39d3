#include "serve/status_page.h"

#include <cmath>
#include <iomanip>

#include "base/text.h"
#include "page/chart.h"
#include "page/page.h"

namespace weightpulse {
namespace {

std::string spell_time(Seconds time) {
  const double seconds = time.count();
  return seconds < 120    ? concat(std::lround(seconds), " s")
         : seconds < 7200 ? concat(std::lround(seconds / 60), " min")
                          : concat(std::lround(seconds / 3600), " h");
}

std::string step_charts(const std::vector<StreamStatus::Step>& recent) {
  Chart bytes = {"Bytes per patch", "step", {}, {{"patch"}}, [](double value) {
                   return with_prefix(value, "B");
                 }};
  Chart gaps = {"Time between versions", "step", {}, {{"seconds"}}, [](double value) {
                  return concat(std::setprecision(3), value, " s");
                }};
  for (size_t i = 0; i < recent.size(); ++i) {
    const Version& version = recent[i].version;
    if (!recent[i].is_anchor) {
      bytes.points.push_back(concat(version.step));
      bytes.lines[0].values.push_back(static_cast<double>(recent[i].bytes));
    }
    if (i == 0) continue;
    gaps.points.push_back(concat(version.step));
    gaps.lines[0].values.push_back(std::max(0.0, version.time - recent[i - 1].version.time));
  }
  return (bytes.points.empty() ? "" : draw(bytes)) + (gaps.points.empty() ? "" : draw(gaps));
}

std::string lag_chart(const std::vector<WorkerStatus>& workers) {
  constexpr uint64_t kLast = 8;
  Chart chart = {"Workers by lag",
                 "versions behind",
                 {},
                 {{"workers", std::vector<double>(kLast + 1)}},
                 [](double value) { return concat(value); }};
  for (uint64_t lag = 0; lag <= kLast; ++lag)
    chart.points.push_back(concat(lag, lag == kLast ? "+" : ""));
  for (const WorkerStatus& worker : workers) ++chart.lines[0].values[std::min(worker.lag, kLast)];
  return draw(chart);
}

std::string worker_table(std::vector<WorkerStatus> workers) {
  std::ranges::stable_sort(workers, std::greater(), [](const WorkerStatus& worker) {
    return std::pair(!worker.error.empty(), worker.lag);
  });
  std::string table =
      "<table><tr><th>Worker<th>Version<th>Behind<th>Pause<th>Last heard<th class='words'>Error";
  for (const WorkerStatus& worker : workers) {
    table +=
        concat("<tr><td>", escape_html(worker.name), "<td>",
               worker.sequence != 0 ? concat(worker.sequence) : "none", "<td>", worker.lag, "<td>",
               std::lround(1000 * worker.pause.count()), " ms<td>", spell_time(worker.silence),
               " ago<td class='words'>", escape_html(worker.error));
  }
  return table + "</table>";
}

}  // namespace

std::string status_page(const StreamStatus& status, std::string_view notice) {
  const auto current = std::ranges::count_if(status.workers, [](const WorkerStatus& each) {
    return each.lag == 0 && each.sequence != 0 && !each.is_dead;
  });
  std::string page = page_start("weightpulse status", "<meta http-equiv='refresh' content='5'>");
  page += concat("<p id='verdict'>", notice, " ");
  if (status.head.sequence != 0) {
    page += concat("Version ", status.head.sequence, " (step ", status.head.step, ") is ",
                   spell_time(status.age), " old. The weights take ",
                   with_prefix(static_cast<double>(status.dense_bytes), "B"), ". ");
  }
  page += status.workers.empty()
              ? "No worker has reported. Only workers with a name report."
              : concat("Current workers: ", current, " of ", status.workers.size(), ".");
  page += "</p><main>" + step_charts(status.recent);
  if (status.workers.empty()) return page + "</main>\n";
  return page + lag_chart(status.workers) + "</main>" + worker_table(status.workers) + "\n";
}

}  // namespace weightpulse
