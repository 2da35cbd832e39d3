#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_verify(Command& command) {
  auto& paths = command.state<std::vector<std::string>>();
  auto& given = command.state<StreamArguments>();
  command.required("TARGET", paths,
                   "A patch; a checkpoint or anchor and the patches on it; or the URL of a stream");
  given.attach_reader(command);
  given.attach_start(command);
  command.run = [&paths, &given, &console = command.console()] {
    const auto report = [&](const Digest& digest, bool proved, const std::string& text) {
      console.result({{"ok", true}, {"digest", digest.hex()}, {"digest_proved", proved}},
                     "ok: " + text);
    };
    if (paths.size() == 1 && Internal::is_stream(paths[0])) {
      given.url = paths[0];
      const StreamInfo stream = verify(given.open(), given.options(console));
      report(stream.versions.back().digest, true,
             std::to_string(stream.versions.size()) + " versions are intact, up to " +
                 text_of(stream.versions.back()));
      return;
    }
    const PatchChain chain(paths);
    if (paths.size() == 1 && chain.patches[0].base()) {
      chain.patches[0].verify(console.execution());
      report(chain.patches[0].target(), false,
             "the patch is intact; put its base first to prove its result too");
      return;
    }
    const Digest result = chain.base ? verify(*chain.base, chain.patches, console.execution())
                                     : verify(chain.patches, console.execution());
    report(result, true, "the result has the digest " + result.hex());
  };
}

}  // namespace weightpulse::cli
