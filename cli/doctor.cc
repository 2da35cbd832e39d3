#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {
namespace {

/// Collects the results of checks, as JSON and as text to print.
struct Findings {
  void add(const std::string& title, const std::vector<Check>& all, bool shows_details) {
    text += (text.empty() ? "" : "\n") + title;
    for (const Check& check : all) {
      checks.push_back({{"name", check.name}, {"passed", check.passed}, {"detail", check.detail}});
      text += (check.passed ? "\n  ok      " : "\n  FAILED  ") + check.name;
      if (shows_details || !check.passed) text += ": " + printable(check.detail);
      if (!check.passed) failed += (failed.empty() ? "" : ", ") + check.name;
    }
  }

  Json checks = Json::array();
  std::string text;
  std::string failed;
};

void check_gpus(Console& console) {
  Findings findings;
  Json gpus = Json::array();
  for (const GpuReport& report : doctor_gpus()) {
    findings.add("GPU " + std::to_string(gpus.size()) + ", " + printable(report.name),
                 report.checks, true);
    gpus.push_back({{"name", report.name}, {"checks", findings.checks}});
    findings.checks.clear();
  }
  console.result({{"ok", findings.failed.empty()}, {"gpus", gpus}}, findings.text);
  if (!findings.failed.empty()) throw IoError("a GPU failed these checks: " + findings.failed);
}

}  // namespace

void define_doctor(Command& command) {
  struct Flags {
    bool read_only = false;
    bool gpu = false;
  };
  auto& flags = command.state<Flags>();
  auto& given = command.state<StoreArguments>();
  given.timeout = 10;
  command.optional("URL", given.url, "The store");
  command.flag("--read-only", flags.read_only,
               "Check only what a worker needs, as is done for http(s)");
  command.flag("--gpu", flags.gpu, "Check each GPU against the CPU, in place of a store");
  given.attach(command);
  command.run = [&flags, &given, &command] {
    if (flags.gpu == command.has("URL")) throw InvalidArgument("give either a URL or --gpu");
    if (flags.gpu) {
      check_gpus(command.console());
      return;
    }
    const std::shared_ptr<Store> store = given.open();
    const bool is_http = given.url.starts_with("http://") || given.url.starts_with("https://");
    Findings findings;
    findings.add(store->name(), doctor(*store, flags.read_only || is_http), false);
    command.console().result({{"ok", findings.failed.empty()}, {"checks", findings.checks}},
                             findings.text);
    if (!findings.failed.empty())
      throw StoreError(store->name() + " failed these checks: " + findings.failed);
  };
}

}  // namespace weightpulse::cli
