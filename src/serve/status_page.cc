#include "serve/status_page.h"

#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>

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

/// Steps repeat from one epoch to the next.
std::string label_of(const Version& version) {
  return version.epoch == 0 ? concat(version.step) : concat(version.step, " e", version.epoch);
}

/// A chart for each number in the versions' metadata, nested ones too.
std::string metadata_charts(const std::vector<StreamStatus::Step>& recent) {
  constexpr size_t kMostCharts = 24;
  std::map<std::string, Chart> charts;
  for (const StreamStatus::Step& step : recent) {
    if (step.version.metadata.empty()) continue;
    const nlohmann::json flat = nlohmann::json::parse(step.version.metadata).flatten();
    for (const auto& [pointer, value] : flat.items()) {
      const double number = value.is_number() ? value.get<double>() : HUGE_VAL;
      // An axis cannot be divided at the very ends of a double's range.
      if (std::abs(number) > 1e100) continue;
      std::string title;
      for (nlohmann::json::json_pointer path(pointer); !path.empty(); path.pop_back())
        title = concat(path.back(), title.empty() ? "" : "/", title);
      const Chart empty = {
          title.empty() ? "metadata" : title, "step", {}, {{title}}, [](double each) {
            return concat(std::setprecision(4), each);
          }};
      Chart& chart = charts.try_emplace(pointer, empty).first->second;
      chart.points.push_back(label_of(step.version));
      chart.lines[0].values.push_back(std::abs(number) < 1e-100 ? 0 : number);
    }
  }
  std::string html;
  for (const auto& [pointer, chart] : charts | std::views::take(kMostCharts)) html += draw(chart);
  return html;
}

std::string resumptions(const std::vector<StreamStatus::Step>& recent) {
  std::string html;
  for (size_t i = 1; i < recent.size(); ++i) {
    const Version& before = recent[i - 1].version;
    const Version& after = recent[i].version;
    if (after.epoch == before.epoch) continue;
    html += concat("<p>Epoch ", after.epoch, " (e", after.epoch, ") began with version ",
                   after.sequence, ": the trainer went back from step ", before.step, " to step ",
                   after.step, ".</p>");
  }
  return html;
}

std::string tag_table(const std::map<std::string, Version>& tags) {
  if (tags.empty()) return "";
  std::string table = "<table><tr><th>Tag<th>Version<th>Step<th>Epoch<th class='words'>Metadata";
  for (const auto& [name, version] : tags) {
    table += concat("<tr><td>", escape_html(name), "<td>", version.sequence, "<td>", version.step,
                    "<td>", version.epoch, "<td class='words'>", escape_html(version.metadata));
  }
  return table + "</table>";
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
      bytes.points.push_back(label_of(version));
      bytes.lines[0].values.push_back(static_cast<double>(recent[i].bytes));
    }
    if (i == 0) continue;
    gaps.points.push_back(label_of(version));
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

std::string status_page(const StreamIdentity& stream, const StreamStatus& status,
                        std::string_view notice) {
  const auto current = std::ranges::count_if(status.workers, [](const WorkerStatus& each) {
    return each.lag == 0 && each.sequence != 0 && !each.is_dead;
  });
  std::string page = page_start("weightpulse status: " + escape_html(stream.name),
                                "<meta http-equiv='refresh' content='5'>");
  page += concat("<p id='verdict'>", notice, " ");
  if (status.head.sequence != 0) {
    page += concat("Version ", status.head.sequence, " (step ", status.head.step,
                   status.head.epoch == 0 ? "" : concat(", epoch ", status.head.epoch),
                   ") of stream ", escape_html(stream.id.substr(0, 8)), " is ",
                   spell_time(status.age), " old. The weights take ",
                   with_prefix(static_cast<double>(status.dense_bytes), "B"), ". ");
  }
  page += status.workers.empty()
              ? "No worker has reported. Only workers with a name report."
              : concat("Current workers: ", current, " of ", status.workers.size(), ".");
  page +=
      concat("</p>", resumptions(status.recent), "<main>", metadata_charts(status.recent),
             step_charts(status.recent), status.workers.empty() ? "" : lag_chart(status.workers),
             "</main>", tag_table(stream.tags));
  return page + (status.workers.empty() ? "" : worker_table(status.workers)) + "\n";
}

}  // namespace weightpulse
