#include "arguments.h"

namespace weightpulse::cli {

void define_forget(Command& command) {
  auto& names = command.state<std::vector<std::string>>();
  auto& given = command.state<StoreArguments>();
  command.required("URL", given.url, "The stream");
  command.optional("NAME", names, "The workers; by default, all that are dead");
  given.attach(command);
  command.run = [&names, &given, &console = command.console()] {
    const std::vector<std::string> forgotten = forget(given.open(), names);
    std::string text;
    for (const std::string& name : forgotten) text += (text.empty() ? "forgot " : ", ") + name;
    console.result({{"forgotten", forgotten}}, text.empty() ? "no worker is dead" : text);
  };
}

}  // namespace weightpulse::cli
