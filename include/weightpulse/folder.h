#pragma once

#include <weightpulse/subscriber.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// What to do once a folder holds a new version. A hook that fails is tried again.
struct Hooks {
  /// Run by the shell, with WEIGHTPULSE_DIR, _STEP, _SEQUENCE and _DIGEST set.
  std::string command = {};
  /// A URL that gets a POST of JSON. The reply must be 2xx, and must not say `"success": false`.
  std::string post_url = {};
  /// Replaces the default body. {dir}, {step}, {sequence} and {digest} are filled in.
  std::string post_body = {};
  /// Sent with the POST as a bearer token.
  std::string post_key = {};
  /// Run by the shell once a version is proved, before anything is written, with WEIGHTPULSE_DIR
  /// set. Use this hook to drain a server. It may run more than once for a version.
  std::string before_command = {};
};

/// Runs `command` and the POST, which follow a new version. Throws IoError if a hook fails.
void run_hooks(const Hooks& hooks, const std::filesystem::path& folder, const Version& version);

struct FolderOptions {
  VersionSelector version = {};
  /// Called once the folder holds the version, before the hooks.
  std::function<void(const Synced&)> synced = {};
  Hooks hooks = {};
  SubscriberOptions subscriber = {};
  /// Reproduces the files of the published checkpoint byte for byte, with the same shards.
  bool as_published = false;
  /// Writes only the changes, into the existing files. No program may be reading those files.
  /// Throws Conflict if a GGUF file is there and cannot take the version in place.
  bool in_place = false;
};

/// Brings a Hugging Face folder to a version, and runs the hooks while the folder is still locked.
/// The weights become one safetensors file, or one in each subfolder. If the call is interrupted,
/// the folder is the old one, the new one, or fails to load. For a stream of GGUF files, `folder`
/// is instead the path of the first file, which ends in ".gguf".
/// Weights that are not from the stream are kept, in the subfolder "replaced-model".
Synced sync(const std::shared_ptr<Store>& store, const std::filesystem::path& folder,
            const FolderOptions& options = {});

/// Syncs the folder to each newest version, or to each version that `options.version.tag` comes to
/// name. Goes on until interrupted, despite transient errors.
[[noreturn]] void follow(const std::shared_ptr<Store>& store, const std::filesystem::path& folder,
                         const FolderOptions& options = {});

#pragma GCC visibility pop

}  // namespace weightpulse
