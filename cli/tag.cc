#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_tag(Command& command) {
  struct Arguments {
    std::string name;
    TagOptions options;
    VersionArguments version;
    bool remove = false;
    StreamArguments stream;
  };
  auto& given = command.state<Arguments>();
  command.required("URL", given.stream.url, "The stream");
  command.required("NAME", given.name, "The tag");
  given.version.attach(command, "Name");
  command.flag("--force", given.options.force, "Move the tag if it names another version");
  command.flag("--delete", given.remove, "Delete the tag, and what only it keeps");
  given.stream.attach_writer(command);
  given.stream.attach_start(command);
  command.run = [&given, &command, &console = command.console()] {
    TagOptions options = given.options;
    options.stream = given.stream.options(console);
    options.version = given.version.selector(command);
    if (given.remove) {
      if (!options.version.is_newest())
        throw InvalidArgument("--delete takes no --step, --sequence or --tag");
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
