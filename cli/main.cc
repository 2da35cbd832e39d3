#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <atomic>
#include <charconv>
#include <csignal>
#include <list>

#include "command.h"

namespace weightpulse::cli {
namespace {

constexpr int kExitUnexpected = 1;

constexpr const char* kFooter =
    "A CHECKPOINT is a safetensors file or a Hugging Face folder.\n"
    "A URL is a path, file://, s3://bucket/prefix or http(s)://.\n\n"
    "Exit codes: 2 InvalidArgument, 3 NotFound, 4 BaseMismatch, 5 SchemaMismatch, 6 CorruptData,\n"
    "7 UnsupportedFormat, 8 IoError, 9 StoreError, 10 Conflict, 11 TrustError, 12 Cancelled.";

struct Definition {
  const char* name;
  const char* help;
  void (*define)(Command&);
};

constexpr std::array<Definition, 19> kCommands = {{
    {"diff", "Write the patch from one checkpoint to another", define_diff},
    {"anchor", "Write a whole checkpoint, compressed", define_anchor},
    {"apply", "Write the checkpoint that patches lead to", define_apply},
    {"digest", "Print the digest of a checkpoint", define_digest},
    {"inspect", "Describe a patch, a checkpoint or a stream", define_inspect},
    {"verify", "Check a patch, patches against their base, or a stream", define_verify},
    {"profile", "Measure how sparse the updates of a run are", define_profile},
    {"publish", "Add a checkpoint to a stream", define_publish},
    {"sync", "Bring a folder up to date with a stream", define_sync},
    {"update", "Tell vLLM and SGLang servers which version to hold", define_update},
    {"status", "Show a stream's newest version, and which version each worker holds",
     define_status},
    {"forget", "Take dead workers off a stream's list", define_forget},
    {"tag", "Name a version of a stream, and keep it through pruning", define_tag},
    {"serve", "Serve or relay a stream over HTTP", define_serve},
    {"copy", "Mirror a stream, with its tags, to another store", define_copy},
    {"merge", "Add multi-step patches and fresh anchors to a stream", define_merge},
    {"prune", "Withdraw and delete old versions of a stream", define_prune},
    {"keygen", "Make keys for signing and encrypting a stream", define_keygen},
    {"doctor", "Check that a store can hold a stream, or that the GPUs compute rightly",
     define_doctor},
}};

std::atomic<bool> stop_requested = false;

void prepare_process() {
  // The first signal stops the work cleanly; a second one ends the process.
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { stop_requested = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  ::sigaction(SIGINT, &action, nullptr);
  ::sigaction(SIGTERM, &action, nullptr);
  // With these signals ignored, a closed pipe or a file size limit makes the write return an error.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Every shard of a checkpoint, and every client of a server, holds a descriptor.
  rlimit files = {};
  if (::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

std::string refuse_empty(const std::string& text) {
  return text.empty() ? "the value is empty; is a variable unset?" : "";
}

template <typename T>
constexpr bool kIsList = false;
template <typename T>
constexpr bool kIsList<std::vector<T>> = true;

template <typename T>
CLI::Option* add(CLI::App& app, const std::string& name, T& value, const std::string& help) {
  CLI::Option* option = app.add_option(name, value, help);
  // A repeated option takes one value each time, so that it does not swallow the positionals.
  if (kIsList<T> && name.starts_with('-')) option->allow_extra_args(false);
  if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, std::optional<int64_t>> ||
                std::is_unsigned_v<T>) {
    // CLI11 would read 010 as octal, and let a number that is too large wrap or stick.
    option->transform([](std::string text) {
      std::conditional_t<std::is_unsigned_v<T>, T, int64_t> number = 0;
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
      if (error != std::errc() || end != text.data() + text.size())
        throw CLI::ValidationError(text + " is not a whole number in range");
      return std::to_string(number);
    });
  }
  if (std::is_same_v<T, double> || std::is_same_v<T, std::optional<double>>)
    option->check(refuse_empty);
  return option;
}

int run(int argc, char** argv, Console& console) {
  CLI::App app(
      "Keeps inference workers bit-identical to their trainer by sending only what changed.",
      "weightpulse");
  app.set_version_flag("--version", "weightpulse " + std::string(version()));
  app.require_subcommand(0, 1);
  std::list<Command> commands;
  const Command* chosen = nullptr;
  for (const Definition& definition : kCommands) {
    CLI::App& sub = *app.add_subcommand(definition.name, definition.help);
    Command& command = commands.emplace_back(sub, console);
    definition.define(command);
    command.flag("--json", console.json, "Print results as JSON, one line each");
    command.optional("--threads", console.threads, "Threads to use (default: all cores, up to 16)");
    sub.callback([&] { chosen = &command; });
  }
  app.footer(kFooter);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& success) {
    return app.exit(success);
  } catch (const CLI::ParseError& error) {
    throw InvalidArgument(std::string(error.what()) + "; see --help");
  }
  if (chosen == nullptr) {
    std::cerr << app.help();
    return static_cast<int>(ErrorKind::kInvalidArgument);
  }
  const InterruptScope scope([] {
    if (stop_requested) throw Cancelled("stopped by a signal");
  });
  chosen->run();
  return 0;
}

}  // namespace

template <typename T>
void Command::optional(const std::string& name, T& value, const std::string& help) {
  CLI::Option* option = add(app_, name, value, help);
  if (value != T()) option->capture_default_str();
}

template <typename T>
void Command::required(const std::string& name, T& value, const std::string& help) {
  add(app_, name, value, help)->required();
}

void Command::protection(const std::string& name, std::string& value, const std::string& help) {
  add(app_, name, value, help)->check(refuse_empty);
}

bool Command::has(const std::string& name) const { return app_.count(name) != 0; }

void Command::flag(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value, help);
}

template void Command::optional(const std::string&, std::string&, const std::string&);
template void Command::optional(const std::string&, std::vector<std::string>&, const std::string&);
template void Command::optional(const std::string&, std::vector<uint64_t>&, const std::string&);
template void Command::optional(const std::string&, std::optional<int64_t>&, const std::string&);
template void Command::optional(const std::string&, uint16_t&, const std::string&);
template void Command::optional(const std::string&, unsigned&, const std::string&);
template void Command::optional(const std::string&, uint64_t&, const std::string&);
template void Command::optional(const std::string&, double&, const std::string&);
template void Command::optional(const std::string&, std::optional<double>&, const std::string&);
template void Command::required(const std::string&, std::string&, const std::string&);
template void Command::required(const std::string&, std::vector<std::string>&, const std::string&);
template void Command::required(const std::string&, int64_t&, const std::string&);

}  // namespace weightpulse::cli

// NOLINTNEXTLINE(bugprone-exception-escape): the check suspects any JSON built from braces.
int main(int argc, char** argv) {
  weightpulse::cli::prepare_process();
  weightpulse::cli::Console console;
  try {
    return weightpulse::cli::run(argc, argv, console);
  } catch (const weightpulse::Error& error) {
    console.fail(to_string(error.kind()), error.what());
    return static_cast<int>(error.kind());
  } catch (const std::exception& error) {
    console.fail("Error", error.what());
    return weightpulse::cli::kExitUnexpected;
  }
}
