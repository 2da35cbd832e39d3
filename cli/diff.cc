#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_diff(Command& command) {
  struct Arguments {
    std::string before, after, out;
    DiffArguments diff;
    StreamArguments stream;
  };
  auto& given = command.state<Arguments>();
  command.required("OLD", given.before, "The checkpoint that the receiver holds");
  command.required("NEW", given.after, "The checkpoint that it should get");
  command.required("-o,--output", given.out, "The patch to write");
  given.diff.attach(command);
  command.protection("--in", given.stream.url, "Take OLD and NEW as steps or tags of this stream");
  given.stream.attach_reader(command);
  given.stream.attach_start(command);
  command.run = [&given, &console = command.console()] {
    if (!given.stream.url.empty()) {
      if (!given.diff.cast.dtype.empty() || !given.diff.cast.keep.empty())
        throw InvalidArgument("versions are compared as they were published, with no --dtype");
      const Patch patch =
          diff_versions(given.stream.open(), Internal::parse_version_name(given.before),
                        Internal::parse_version_name(given.after), given.out,
                        parse_codec(given.diff.codec), given.stream.options(console));
      return report_written(console, patch, given.out);
    }
    const Checkpoint before = Checkpoint::open(given.before);
    report_written(
        console,
        diff(before, Checkpoint::open(given.after), given.out, given.diff.options(console)),
        given.out);
  };
}

}  // namespace weightpulse::cli
