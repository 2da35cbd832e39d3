#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {
namespace {

struct Arguments {
  std::string folder;
  std::optional<int64_t> step;
  uint64_t sequence = 0;
  bool follow = false;
  bool as_published = false;
  double max_age = 0;
  Hooks hooks;
  StreamArguments stream;
};

void report(const Synced& synced, Console& console) {
  const double lag =
      Seconds(std::chrono::system_clock::now().time_since_epoch()).count() - synced.version.time;
  Json data = json_of(synced.version);
  data.update({{"bytes", synced.bytes},
               {"patches", synced.patches},
               {"from_anchor", synced.from_anchor},
               {"repaired", synced.repaired},
               {"lag_seconds", lag}});
  std::string route = synced.from_anchor ? "an anchor" : "";
  if (synced.patches != 0) {
    route += (route.empty() ? "" : " and ") + std::to_string(synced.patches) +
             (synced.patches == 1 ? " patch" : " patches");
  }
  route = route.empty() ? "already held" : route + ", " + human_bytes(synced.bytes);
  console.result(data, text_of(synced.version) + ": " + route +
                           (synced.repaired ? ", repaired" : "") + "; lag " + fixed(lag, 1) + " s");
}

void run(const Arguments& given, bool has_sequence, Console& console) {
  if (given.follow && (given.step || has_sequence))
    throw InvalidArgument("--step or --sequence names one version, so it cannot go with --follow");
  if (!given.hooks.post_body.empty() && given.hooks.post_url.empty())
    throw InvalidArgument("--post-body needs --post");
  if (!(given.max_age >= 0)) throw InvalidArgument("--max-age cannot be negative");
  const FolderOptions options = {
      .step = given.step,
      .sequence = has_sequence ? std::optional(given.sequence) : std::nullopt,
      .synced = [&](const Synced& result) { report(result, console); },
      .hooks = given.hooks,
      .subscriber = {given.max_age > 0 ? std::optional(Seconds(given.max_age)) : std::nullopt,
                     given.stream.options(console)},
      .as_published = given.as_published};
  if (given.follow) {
    run_until_signal([&] { follow_folder(given.stream.open(), given.folder, options); });
  } else {
    sync_folder(given.stream.open(), given.folder, options);
  }
}

}  // namespace

void define_sync(Command& command) {
  auto& given = command.state<Arguments>();
  command.required("URL", given.stream.url, "The stream");
  command.required("DIR", given.folder, "The Hugging Face folder to create or update");
  command.optional("--step", given.step,
                   "Go to the newest version with this step, not to the newest of all");
  command.optional("--sequence", given.sequence, "Go to the version with this number");
  command.flag("--follow", given.follow, "Keep the folder current until a signal");
  command.flag("--as-published", given.as_published,
               "Give back a published checkpoint's own shards and index, byte for byte");
  command.optional("--exec", given.hooks.command,
                   "After each version, run this with WEIGHTPULSE_DIR, _STEP, _SEQUENCE, _DIGEST");
  command.optional("--post", given.hooks.post_url, "After each version, POST JSON to this URL");
  command.optional("--post-body", given.hooks.post_body,
                   "That JSON, with {dir}, {step}, {sequence} and {digest} filled in");
  command.optional(
      "--max-age", given.max_age,
      "Refuse a newest version that is older than this many seconds, or further ahead");
  given.stream.attach_reader(command);
  command.run = [&given, &command] { run(given, command.has("--sequence"), command.console()); };
}

}  // namespace weightpulse::cli
