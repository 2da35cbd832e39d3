#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {
namespace {

struct Arguments {
  std::string folder;
  VersionArguments version;
  std::string name;
  bool follow = false;
  bool as_published = false;
  bool in_place = false;
  Hooks hooks;
  std::string post_key_file;
  SubscriberArguments stream;
};

void run(const Arguments& given, const VersionSelector& version, Console& console) {
  if (!given.hooks.post_body.empty() && given.hooks.post_url.empty())
    throw InvalidArgument("--post-body needs --post");
  if (!given.post_key_file.empty() && given.hooks.post_url.empty())
    throw InvalidArgument("--post-key-file needs --post");
  Hooks hooks = given.hooks;
  hooks.post_key = read_token(given.post_key_file);
  SubscriberOptions subscriber = given.stream.subscriber(console);
  subscriber.name = given.name;
  const FolderOptions options = {
      .version = version,
      .synced = [&](const Synced& result) { console.result(json_of(result), text_of(result)); },
      .hooks = hooks,
      .subscriber = subscriber,
      .as_published = given.as_published,
      .in_place = given.in_place};
  if (given.follow) {
    run_until_signal([&] { follow(given.stream.open(), given.folder, options); });
  } else {
    sync(given.stream.open(), given.folder, options);
  }
}

}  // namespace

void define_sync(Command& command) {
  auto& given = command.state<Arguments>();
  command.required("URL", given.stream.url, "The stream");
  command.required("DIR", given.folder,
                   "The Hugging Face folder, or the .gguf file, to create or update");
  given.version.attach(command, "Go to");
  command.protection("--name", given.name, "Report the folder's version under this name");
  command.flag("--follow", given.follow,
               "Keep the folder current, or with the tag, until a signal");
  command.flag("--as-published", given.as_published,
               "Give back a published checkpoint's own shards and index, byte for byte");
  command.flag("--in-place", given.in_place,
               "Write only what changed, into files that nothing may be reading");
  command.optional(
      "--exec-before", given.hooks.before_command,
      "Before a version is written, run this with WEIGHTPULSE_DIR, as to drain a server");
  command.optional("--exec", given.hooks.command,
                   "After each version, run this with WEIGHTPULSE_DIR, _STEP, _SEQUENCE, _DIGEST");
  command.optional("--post", given.hooks.post_url, "After each version, POST JSON to this URL");
  command.optional("--post-body", given.hooks.post_body,
                   "That JSON, with {dir}, {step}, {sequence} and {digest} filled in");
  command.protection("--post-key-file", given.post_key_file,
                     "A file with the key that the POST carries as a bearer token");
  given.stream.attach_subscriber(command);
  given.stream.attach_start(command);
  command.run = [&given, &command] {
    run(given, given.version.selector(command), command.console());
  };
}

}  // namespace weightpulse::cli
