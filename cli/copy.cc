#include "arguments.h"

namespace weightpulse::cli {

void define_copy(Command& command) {
  struct Arguments {
    StoreArguments source;
    std::string target;
    bool follow = false;
  };
  auto& given = command.state<Arguments>();
  command.required("SOURCE", given.source.url, "The stream");
  command.required("TARGET", given.target, "The folder or bucket of its mirror");
  command.flag("--follow", given.follow, "Keep copying until a signal");
  given.source.attach(command);
  command.run = [&given, &console = command.console()] {
    StoreArguments target = given.source;
    target.url = given.target;
    const StreamOptions options = StreamArguments().options(console);
    const auto report = [&](const Copied& done) {
      console.result(
          {{"sequence", done.sequence}, {"bytes", done.bytes}},
          "copied " + human_bytes(done.bytes) + ", up to version " + std::to_string(done.sequence));
    };
    if (!given.follow) return report(copy(given.source.open(), target.open(), options));
    run_until_signal([&] { copy_forever(given.source.open(), target.open(), options, report); });
  };
}

}  // namespace weightpulse::cli
