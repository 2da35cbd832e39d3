#pragma once

#include <weightpulse/weightpulse.h>

#include <functional>
#include <string>

#include "console.h"

namespace CLI {
class App;
}

namespace weightpulse::cli {

/// One subcommand. This class keeps CLI11, which is slow to compile, out of the commands' own
/// files.
class Command {
 public:
  Command(CLI::App& app, Console& console) : app_(app), console_(console) {}

  /// A value that lives as long as the program, for options to be parsed into.
  template <typename T>
  T& state() {
    auto value = std::make_shared<T>();
    states_.push_back(value);
    return *value;
  }

  /// A `name` without dashes is positional. A default other than empty or zero is shown.
  template <typename T>
  void optional(const std::string& name, T& value, const std::string& help);
  template <typename T>
  void required(const std::string& name, T& value, const std::string& help);
  /// An optional string that would be unsafe to ignore, such as a key file or a tag. An empty
  /// value, as from an unset shell variable, is refused.
  void protection(const std::string& name, std::string& value, const std::string& help);
  void flag(const std::string& name, bool& value, const std::string& help);

  /// Whether the command line had this option.
  bool has(const std::string& name) const;
  Console& console() const { return console_; }
  /// What to do once the options are parsed.
  std::function<void()> run;

 private:
  CLI::App& app_;
  Console& console_;
  std::vector<std::shared_ptr<void>> states_;
};

// Each function declares one command's options and action.
void define_anchor(Command& command);
void define_apply(Command& command);
void define_copy(Command& command);
void define_diff(Command& command);
void define_digest(Command& command);
void define_doctor(Command& command);
void define_forget(Command& command);
void define_inspect(Command& command);
void define_keygen(Command& command);
void define_merge(Command& command);
void define_profile(Command& command);
void define_prune(Command& command);
void define_publish(Command& command);
void define_serve(Command& command);
void define_status(Command& command);
void define_sync(Command& command);
void define_tag(Command& command);
void define_update(Command& command);
void define_verify(Command& command);

}  // namespace weightpulse::cli
