#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_diff(Command& command) {
  struct Arguments {
    std::string before, after, out;
    DiffArguments diff;
  };
  auto& given = command.state<Arguments>();
  command.required("OLD", given.before, "The checkpoint that the receiver holds");
  command.required("NEW", given.after, "The checkpoint that it should get");
  command.required("-o,--output", given.out, "The patch to write");
  given.diff.attach(command);
  command.run = [&given, &console = command.console()] {
    const Checkpoint before = Checkpoint::open(given.before);
    report_written(console,
                   diff(before, given.diff.cast.open(given.after, console), given.out,
                        given.diff.options(console)),
                   given.out);
  };
}

}  // namespace weightpulse::cli
