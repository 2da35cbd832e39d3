#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_apply(Command& command) {
  struct Arguments {
    std::vector<std::string> paths;
    std::string out;
  };
  auto& given = command.state<Arguments>();
  command.required("BASE_AND_PATCHES", given.paths,
                   "A checkpoint or an anchor, then the patches in order");
  command.required("-o,--output", given.out,
                   "The result: a file for a file, a new folder for a folder");
  command.run = [&given, &console = command.console()] {
    const PatchChain chain(given.paths);
    const Digest result =
        chain.base ? weightpulse::apply(*chain.base, chain.patches, given.out, console.execution())
                   : weightpulse::apply(chain.patches, given.out, console.execution());
    console.result({{"path", given.out}, {"digest", result.hex()}},
                   given.out + ": digest " + result.hex());
  };
}

}  // namespace weightpulse::cli
