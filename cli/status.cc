#include <iomanip>

#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {
namespace {

Json json_of_status(const StreamStatus& status) {
  Json data = {{"head", json_of(status.head)},
               {"age_seconds", status.age.count()},
               {"dense_bytes", status.dense_bytes},
               {"recent", Json::array()},
               {"workers", Json::array()}};
  for (const auto& [version, bytes, is_anchor] : status.recent) {
    data["recent"].push_back(json_of(version));
    data["recent"].back().update({{"bytes", bytes}, {"is_anchor", is_anchor}});
  }
  for (const WorkerStatus& worker : status.workers) {
    data["workers"].push_back({{"name", worker.name},
                               {"sequence", worker.sequence},
                               {"lag", worker.lag},
                               {"time", worker.time},
                               {"pause_seconds", worker.pause.count()},
                               {"silence_seconds", worker.silence.count()},
                               {"bytes", worker.bytes},
                               {"dead", worker.is_dead},
                               {"error", worker.error.empty() ? Json() : Json(worker.error)}});
  }
  return data;
}

std::string text_of_pace(const StreamStatus& status) {
  uint64_t bytes = 0;
  uint64_t patches = 0;
  for (const StreamStatus::Step& step : status.recent) {
    bytes += step.is_anchor ? 0 : step.bytes;
    patches += step.is_anchor ? 0 : 1;
  }
  const Version& first = status.recent.front().version;
  if (patches == 0 || first == status.head) return "";
  const auto steps = static_cast<double>(status.head.sequence - first.sequence);
  return "\nlately a version every " + fixed((status.head.time - first.time) / steps, 1) +
         " s, with patches of " + human_bytes(bytes / patches) + " for weights of " +
         human_bytes(status.dense_bytes);
}

/// A table of at most `most` workers. Workers with an error come first, then those furthest behind.
std::string text_of_workers(std::vector<WorkerStatus> workers, size_t most) {
  if (workers.empty()) return "\nno worker has reported; only workers with a name report";
  std::ranges::stable_sort(workers, std::greater(), [](const WorkerStatus& worker) {
    return std::pair(!worker.error.empty(), worker.lag);
  });
  const auto current = std::ranges::count_if(
      workers, [](const WorkerStatus& worker) { return worker.lag == 0 && !worker.is_dead; });
  std::ostringstream out;
  out << "\ncurrent workers: " << current << " of " << workers.size()
      << "\n version  behind  pause ms  heard s  worker";
  for (const WorkerStatus& worker : std::span(workers).first(std::min(most, workers.size()))) {
    out << "\n"
        << std::setw(8) << (worker.sequence != 0 ? std::to_string(worker.sequence) : "none")
        << std::setw(8) << worker.lag << std::setw(10) << fixed(1000 * worker.pause.count(), 1)
        << std::setw(9) << fixed(worker.silence.count(), 0) << "  " << printable(worker.name)
        << (worker.error.empty() ? "" : "  (" + printable(worker.error) + ")");
  }
  if (workers.size() > most) out << "\nand " << workers.size() - most << " more";
  return out.str();
}

void show_status(const StreamStatus& status, bool redraws, Console& console) {
  constexpr size_t kScreenful = 18;
  console.result(json_of_status(status),
                 (redraws ? "\033[H\033[J" : "") + text_of(status.head) + " is " +
                     fixed(status.age.count(), 1) + " s old" + text_of_pace(status) +
                     text_of_workers(status.workers, redraws ? kScreenful : SIZE_MAX));
}

}  // namespace

void define_status(Command& command) {
  struct Arguments {
    bool watch = false;
    StreamArguments stream;
  };
  auto& given = command.state<Arguments>();
  command.required("URL", given.stream.url, "The stream");
  command.flag("--watch", given.watch, "Show it again every two seconds, until a signal");
  given.stream.attach_reader(command);
  command.run = [&given, &console = command.console()] {
    const std::shared_ptr<Store> store = given.stream.open();
    const StreamOptions options = given.stream.options(console);
    if (!given.watch) return show_status(status(store, options), false, console);
    run_until_signal([&] {
      watch_status(store, options, [&](const StreamStatus& now) {
        show_status(now, console.is_for_a_person(), console);
      });
    });
  };
}

}  // namespace weightpulse::cli
