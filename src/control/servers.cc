#include <list>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/task.h"
#include "base/text.h"
#include "control/server_api.h"
#include "store/http/url.h"
#include "stream/read/head_tracker.h"
#include "stream/read/retry.h"
#include "stream/read/route_finder.h"

namespace weightpulse {
namespace {

using nlohmann::json;

void announce(const std::string& address, const ServerUpdate& done, const ServersOptions& options) {
  if (options.updated) options.updated(public_part(address), done);
}

/// Sends `call` once to each life of a server, so that somebody else may pin the server meanwhile.
[[noreturn]] void keep_following(ServerApi& server, const std::string& address, const json& call,
                                 const ServersOptions& options) {
  OutageLog log(options.client.warn);
  Backoff backoff(Seconds(0.5), Seconds(10));
  for (ServerApi::Status known;;) {
    try {
      ServerApi::Status now = server.status();
      if (now.instance != known.instance) {
        server.aim_and_wait(call);
        now = server.status();
        known = {now.instance};
      }
      if (now.last && now.updates != known.updates) announce(address, *now.last, options);
      known.updates = now.updates;
      log.clear(concat(public_part(address), " follows again"));
      backoff.reset();
      pause_for(Seconds(0.5));
    } catch (const Error& error) {
      check_interrupt();
      log.report(concat(to_string(error.kind()), ": ", error.what(), "; trying again"),
                 std::string(to_string(error.kind())));
      pause_for(backoff.next());
    }
  }
}

}  // namespace

void update_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& addresses,
                    const ServersOptions& options) {
  const VersionSelector& version = options.version;
  version.check();
  if (options.follow && (version.step || version.sequence))
    throw InvalidArgument("a step or sequence number names one version, so it cannot be followed");
  std::map<std::string, ServerApi> servers;
  for (const std::string& address : addresses)
    servers.try_emplace(address, address, options.client);
  const StreamContext context(store, options.subscriber.stream);
  HeadTracker tracker(context, options.subscriber.max_age);
  json call = json_of(version);
  call.update({{"follow", options.follow}, {"complete", options.complete}});
  std::list<Task> tasks;

  if (options.follow) {
    tracker.warn_while_empty();
    repeat_forever(context, [&](Seconds wait) {
      for (const Task& task : tasks) {
        if (const std::exception_ptr failure = task.failure()) std::rethrow_exception(failure);
      }
      const std::optional<Record> head = tracker.wait(tasks.empty() ? 0 : tracker.highest(), wait);
      if (!head || !tasks.empty()) return;
      call["stream_id"] = head->stream;
      for (auto& each : servers)
        tasks.emplace_back([&] { keep_following(each.second, each.first, call, options); });
    });
  }
  const Record head = tracker.current(Seconds(0));
  const Version wanted =
      version.is_newest() ? head.version : RouteFinder(context, head).find(version).version;
  call["digest"] = wanted.digest.hex();
  // A tagged version may have been pruned, and then only its tag leads to it.
  if (!version.tag) call.update({{"step", nullptr}, {"sequence", wanted.sequence}});
  for (auto& each : servers)
    tasks.emplace_back([&] { announce(each.first, each.second.aim_and_wait(call), options); });
  std::exception_ptr first;
  for (Task& task : tasks) {
    task.wait(Seconds::max());
    const std::exception_ptr failure = task.failure();
    if (!first) first = failure;
    // Only the first failure can be thrown, so the others are logged.
    if (!failure || failure == first) continue;
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      context.warn(error.what());
    }
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace weightpulse
