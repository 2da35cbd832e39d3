#pragma once

#include <weightpulse/internal/access.h>

#include "command.h"

/// Groups of options that several commands share. A group's `attach` declares its options on a
/// command.
namespace weightpulse::cli {

struct CastArguments {
  std::string dtype;
  std::vector<std::string> keep;

  void attach(Command& command);
  Cast cast() const;
};

struct DiffArguments {
  std::string codec = "relative";
  CastArguments cast;

  void attach(Command& command);
  DiffOptions options(Console& console) const;
};

struct StoreArguments {
  std::string url;
  double timeout = StoreOptions().timeout.count();
  std::string token_file;
  std::string ca_file;

  /// Declares every option but `url`, which each command declares itself.
  void attach(Command& command, const std::string& token_option = "--token-file");
  std::shared_ptr<Store> open() const;
};

struct StreamArguments : StoreArguments {
  std::string sign_key;
  std::vector<std::string> trust;
  std::string secret;
  std::string stream_id;
  std::string start_from;

  void attach_reader(Command& command);
  void attach_writer(Command& command);
  /// For commands that need the weights.
  void attach_start(Command& command);
  StreamOptions options(Console& console) const;
};

struct SubscriberArguments : StreamArguments {
  std::optional<double> max_age;
  std::string probe_address;

  void attach_subscriber(Command& command);
  /// If --probe was given, starts the liveness probe, which runs for as long as the result lives.
  SubscriberOptions subscriber(Console& console) const;
};

struct VersionArguments {
  std::optional<int64_t> step;
  uint64_t sequence = 0;
  std::string tag;

  /// `verb` starts the help of each option, such as "Go to".
  void attach(Command& command, const std::string& verb);
  VersionSelector selector(const Command& command) const;
};

struct RetentionArguments {
  uint64_t versions = 0;
  uint64_t anchors = 0;
  double grace = 0;

  void attach(Command& command);
  /// The result has only the fields that the command line gave.
  Retention retention(const Command& command) const;
};

/// Reads a token, which must be the file's only word. A token is never passed as an argument, where
/// other users could see it.
std::string read_token(const std::string& path);

/// A checkpoint or an anchor, and the patches that follow it.
struct PatchChain {
  explicit PatchChain(const std::vector<std::string>& paths);

  std::optional<Checkpoint> base;
  std::vector<Patch> patches;
};

/// Runs `body`, which goes on until a signal stops it. Being stopped does not count as a failure.
void run_until_signal(const std::function<void()>& body);

}  // namespace weightpulse::cli
