#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_anchor(Command& command) {
  struct Arguments {
    std::string checkpoint, out;
    CastArguments cast;
  };
  auto& given = command.state<Arguments>();
  command.required("CHECKPOINT", given.checkpoint, "The weights to compress");
  command.required("-o,--output", given.out, "The anchor to write");
  given.cast.attach(command);
  command.run = [&given, &console = command.console()] {
    const DiffOptions options = {.cast = given.cast.cast(), .execution = console.execution()};
    report_written(console, anchor(Checkpoint::open(given.checkpoint), given.out, options),
                   given.out);
  };
}

}  // namespace weightpulse::cli
