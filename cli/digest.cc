#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_digest(Command& command) {
  auto& path = command.state<std::string>();
  auto& cast = command.state<CastArguments>();
  command.required("CHECKPOINT", path, "A safetensors file or a Hugging Face folder");
  cast.attach(command);
  command.run = [&path, &cast, &console = command.console()] {
    const std::string hex = digest(Checkpoint::open(path), console.execution(), cast.cast()).hex();
    console.result({{"path", path}, {"digest", hex}}, hex);
  };
}

}  // namespace weightpulse::cli
