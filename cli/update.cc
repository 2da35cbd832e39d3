#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {
namespace {

struct UpdateArguments {
  std::vector<std::string> servers;
  VersionArguments version;
  bool follow = false;
  bool complete = false;
  std::string api_key_file;
  std::string server_url;
  std::string host_copy;
  SubscriberArguments stream;
};

/// Makes a relative path absolute, since a server's working folder differs from this command's.
std::string for_server(const std::string& path) {
  const bool is_fixed = path.find("://") != std::string::npos || path.starts_with("~/");
  return is_fixed ? path : std::filesystem::absolute(path).lexically_normal().native();
}

std::string settings_of(const UpdateArguments& given) {
  const SubscriberArguments& stream = given.stream;
  Json settings = {{"url", given.server_url.empty() ? for_server(stream.url) : given.server_url}};
  if (!given.host_copy.empty()) settings["host_copy"] = for_server(given.host_copy);
  for (const std::string& path : stream.trust) settings["trust"].push_back(for_server(path));
  if (!stream.secret.empty()) settings["secret"] = for_server(stream.secret);
  if (!stream.stream_id.empty()) settings["stream_id"] = stream.stream_id;
  return settings.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void report_update(const std::string& address, const ServerUpdate& done, Console& console) {
  const Proof& proof = done.proof;
  Json data = json_of(done.synced);
  data.update({{"server", address},
               {"pause_seconds", done.pause.count()},
               {"complete", done.was_complete},
               {"proved", proof.proved.size()},
               {"reloaded", proof.reloaded},
               {"unused", proof.unused},
               {"frozen", proof.frozen}});
  std::string tensors = std::to_string(proof.proved.size()) + " tensors proved";
  if (!proof.reloaded.empty())
    tensors += ", " + std::to_string(proof.reloaded.size()) + " only reloaded";
  if (!proof.unused.empty()) tensors += ", " + std::to_string(proof.unused.size()) + " unused";
  if (!proof.frozen.empty()) tensors += ", " + std::to_string(proof.frozen.size()) + " frozen";
  console.result(data, printable(address) + ": " + text_of(done.synced) + "; paused " +
                           fixed(1000 * done.pause.count(), 0) + " ms" +
                           (done.was_complete ? " for a complete load; " : "; ") + tensors);
}

void run_update(const UpdateArguments& given, const VersionSelector& version, Console& console) {
  const SubscriberOptions subscriber = given.stream.subscriber(console);
  const std::shared_ptr<Store> store = given.stream.open();
  const ServersOptions options = {
      .version = version,
      .follow = given.follow,
      .complete = given.complete,
      .updated = [&](const std::string& address,
                     const ServerUpdate& done) { report_update(address, done, console); },
      .client = {.settings = settings_of(given),
                 .api_key = read_token(given.api_key_file),
                 .warn = subscriber.stream.warn},
      .subscriber = subscriber};
  const auto update = [&] { update_servers(store, given.servers, options); };
  if (given.follow) {
    run_until_signal(update);
  } else {
    update();
  }
}

}  // namespace

void define_update(Command& command) {
  auto& given = command.state<UpdateArguments>();
  command.required("URL", given.stream.url, "The stream");
  command.required("SERVER", given.servers, "Each server's address, such as http://127.0.0.1:8000");
  given.version.attach(command, "Go to");
  command.flag("--follow", given.follow,
               "Have them follow the stream or --tag, also after restarts");
  command.flag("--complete", given.complete, "Have them load every tensor, not only the changes");
  command.protection("--api-key-file", given.api_key_file, "A file with the servers' API key");
  command.protection("--server-url", given.server_url,
                     "The stream as servers with any_url reach it, if not by URL");
  command.protection("--host-copy", given.host_copy,
                     "The folder that the servers' own settings name for a host copy");
  given.stream.attach_subscriber(command);
  command.run = [&given, &command] {
    run_update(given, given.version.selector(command), command.console());
  };
}

}  // namespace weightpulse::cli
