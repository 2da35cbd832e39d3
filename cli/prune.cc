#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_prune(Command& command) {
  auto& retention = command.state<RetentionArguments>();
  auto& dry_run = command.state<bool>();
  auto& given = command.state<StreamArguments>();
  command.required("URL", given.url, "The stream");
  retention.attach(command);
  command.flag("--dry-run", dry_run, "Say what would happen, and change nothing");
  given.attach_writer(command);
  command.run = [&command, &retention, &dry_run, &given, &console = command.console()] {
    const Pruned pruned =
        prune(given.open(), retention.retention(command), given.options(console), dry_run);
    const std::string verb = dry_run ? " would be " : " are ";
    console.result({{"oldest", pruned.oldest}, {"removed", pruned.removed}, {"dry_run", dry_run}},
                   "versions from " + std::to_string(pruned.oldest) + " on" + verb + "offered; " +
                       std::to_string(pruned.removed.size()) + " keys past the grace period" +
                       verb + "deleted");
  };
}

}  // namespace weightpulse::cli
