#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_tag(Command& command) {
  struct Arguments {
    std::string name;
    TagOptions options;
    uint64_t sequence = 0;
    bool remove = false;
    StreamArguments stream;
  };
  auto& given = command.state<Arguments>();
  command.required("URL", given.stream.url, "The stream");
  command.required("NAME", given.name, "The tag");
  command.optional("--step", given.options.step,
                   "Name the newest version with this step, not the newest of all");
  command.optional("--sequence", given.sequence, "Name the version with this number");
  command.flag("--force", given.options.force, "Move the tag if it names another version");
  command.flag("--delete", given.remove, "Delete the tag, and the anchor that it keeps");
  given.stream.attach_writer(command);
  command.run = [&given, &command, &console = command.console()] {
    TagOptions options = given.options;
    options.stream = given.stream.options(console);
    if (command.has("--sequence")) options.sequence = given.sequence;
    if (given.remove) {
      if (options.step || options.sequence)
        throw InvalidArgument("--delete takes no --step or --sequence");
      untag(given.stream.open(), given.name, options.stream);
      return console.result({{"deleted", given.name}}, "deleted tag " + given.name);
    }
    const Version version = tag(given.stream.open(), given.name, options);
    Json data = json_of(version);
    data["tag"] = given.name;
    console.result(data, given.name + " names " + text_of(version));
  };
}

}  // namespace weightpulse::cli
