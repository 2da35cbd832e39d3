#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_merge(Command& command) {
  auto& options = command.state<MergeOptions>();
  auto& follow = command.state<bool>();
  auto& given = command.state<StreamArguments>();
  command.required("URL", given.url, "The stream; run this on a machine near it");
  command.optional("--span", options.spans,
                   "Write one patch across each run of this many versions; may repeat");
  command.flag("--anchor", options.anchor, "Write an anchor even if joining is still cheap");
  command.flag("--follow", follow, "Keep merging until a signal");
  given.attach_writer(command);
  given.attach_start(command);
  command.run = [&options, &follow, &given, &console = command.console()] {
    options.stream = given.options(console);
    if (follow) {
      const auto report = [&](const Link& link) {
        console.result(json_of(link), "added " + text_of(link));
      };
      run_until_signal([&] { merge_forever(given.open(), options, report); });
      return;
    }
    Json added = Json::array();
    std::string text;
    for (const Link& link : merge(given.open(), options)) {
      added.push_back(json_of(link));
      text += (text.empty() ? "added " : "\nadded ") + text_of(link);
    }
    console.result({{"added", added}}, text.empty() ? "nothing to merge" : text);
  };
}

}  // namespace weightpulse::cli
