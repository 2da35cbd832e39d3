#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_keygen(Command& command) {
  auto& prefix = command.state<std::string>();
  command.required("PREFIX", prefix, "Writes PREFIX.key, PREFIX.pub and PREFIX.secret");
  command.run = [&prefix, &console = command.console()] {
    keygen(prefix);
    console.result(
        {{"sign_key", prefix + ".key"}, {"trust", prefix + ".pub"}, {"secret", prefix + ".secret"}},
        prefix + ".key     for the trainer alone: --sign-key\n" + prefix +
            ".pub     for workers: --trust\n" + prefix + ".secret  for both, to encrypt: --secret");
  };
}

}  // namespace weightpulse::cli
