#include <weightpulse/engine_client.h>

#include <list>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/task.h"
#include "base/text.h"
#include "store/http/url.h"
#include "stream/read/head_tracker.h"
#include "stream/read/retry.h"
#include "stream/read/route_finder.h"

namespace weightpulse {
namespace {

/// The stream's newest version. One thread sets it, and each server's thread waits for a change.
class Newest {
 public:
  void set(const Version& version) {
    const std::scoped_lock lock(mutex_);
    version_ = version;
    changed_.notify_all();
  }

  /// Returns the newest version, after waiting up to `timeout` for it to differ from `known`.
  Version get(const Version& known, Seconds timeout) {
    std::unique_lock lock(mutex_);
    wait_until(changed_, lock, [&] { return version_ != known; }, deadline_after(timeout));
    return version_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Version version_;
};

void update_one(EngineClient& client, const std::string& address, const Version& version,
                const ServersOptions& options) {
  // A tagged version may have been pruned, and then only its tag leads to it.
  const VersionSelector selector =
      options.version.tag ? options.version : VersionSelector{.sequence = version.sequence};
  const ServerUpdate done = client.update(selector, options.complete, version.digest);
  if (options.updated) options.updated(public_part(address), done);
}

[[noreturn]] void keep_current(EngineClient& client, const std::string& address, Newest& newest,
                               const ServersOptions& options) {
  constexpr Seconds kRestartCheck{1};
  OutageLog log(options.client.warn);
  Backoff backoff(Seconds(0.5), Seconds(10));
  for (Version held;;) {
    const Version wanted = newest.get(held, kRestartCheck);
    try {
      if (wanted.sequence == 0 ||
          (wanted == held && client.weight_version() == concat(held.sequence)))
        continue;
      update_one(client, address, wanted, options);
      held = wanted;
      log.clear(concat(public_part(address), " follows again"));
      backoff.reset();
    } catch (const Error& error) {
      check_interrupt();
      held = {};
      log.report(concat(to_string(error.kind()), ": ", error.what(), "; trying again"),
                 std::string(to_string(error.kind())));
      pause_for(backoff.next());
    }
  }
}

}  // namespace

void update_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& addresses,
                    const ServersOptions& options) {
  options.version.check();
  if (options.follow && !options.version.is_newest())
    throw InvalidArgument(
        "a tag, step or sequence number names one version, so it cannot be followed");
  std::map<std::string, EngineClient> clients;
  for (const std::string& address : addresses)
    clients.try_emplace(address, address, options.client);
  const StreamContext context(store, options.subscriber.stream);
  HeadTracker tracker(context, options.subscriber.max_age);
  Newest newest;
  Version wanted;
  std::list<Task> tasks;

  if (options.follow) {
    for (auto& each : clients)
      tasks.emplace_back([&] { keep_current(each.second, each.first, newest, options); });
    tracker.warn_while_empty();
    repeat_forever(context, [&](Seconds wait) {
      for (const Task& task : tasks) {
        if (const std::exception_ptr failure = task.failure()) std::rethrow_exception(failure);
      }
      if (const std::optional<Record> head = tracker.wait(wanted.sequence, wait, wanted.digest))
        newest.set(wanted = head->version);
    });
  }
  const Record head = tracker.current(Seconds(0));
  wanted = options.version.is_newest() ? head.version
                                       : RouteFinder(context, head).find(options.version).version;
  for (auto& each : clients)
    tasks.emplace_back([&] { update_one(each.second, each.first, wanted, options); });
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
