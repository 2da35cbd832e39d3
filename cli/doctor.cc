#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_doctor(Command& command) {
  auto& read_only = command.state<bool>();
  auto& given = command.state<StoreArguments>();
  given.timeout = 10;
  command.required("URL", given.url, "The store");
  command.flag("--read-only", read_only, "Check only what a worker needs, as is done for http(s)");
  given.attach(command);
  command.run = [&read_only, &given, &console = command.console()] {
    const std::shared_ptr<Store> store = given.open();
    const bool is_http = given.url.starts_with("http://") || given.url.starts_with("https://");
    Json checks = Json::array();
    std::string text = store->name();
    std::string failed;
    for (const Check& check : doctor(*store, read_only || is_http)) {
      checks.push_back({{"name", check.name}, {"passed", check.passed}, {"detail", check.detail}});
      text += check.passed ? "\n  ok      " + check.name
                           : "\n  FAILED  " + check.name + ": " + printable(check.detail);
      if (!check.passed) failed += (failed.empty() ? "" : ", ") + check.name;
    }
    console.result({{"ok", failed.empty()}, {"checks", checks}}, text);
    if (!failed.empty()) throw StoreError(store->name() + " failed these checks: " + failed);
  };
}

}  // namespace weightpulse::cli
