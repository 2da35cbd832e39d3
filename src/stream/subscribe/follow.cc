#include <weightpulse/folder.h>

#include "base/text.h"
#include "stream/read/retry.h"
#include "stream/subscribe/folder.h"

namespace weightpulse {
namespace {

class FolderFollower {
 public:
  FolderFollower(const std::shared_ptr<Store>& store, const fs::path& folder,
                 const SubscriberOptions& options)
      : context_(store, options.stream),
        tracker_(context_, options.max_age),
        folder_(context_, folder) {
    const SyncedFolder::Note note = folder_.note();
    tracker_.resume(note.stream, note.highest,
                    concat("delete ", folder_.note_path(), " to follow it"));
  }

  const StreamContext& context() const { return context_; }
  HeadTracker& tracker() { return tracker_; }

  Synced sync(const Record& head, std::optional<int64_t> step) {
    const bool is_new = !is_folder(folder_.path());
    try {
      const File lock = folder_.lock();
      // Another process may have gone further while we waited for the lock.
      const uint64_t highest = folder_.note().highest;
      const Record newest = highest > head.version.sequence ? tracker_.current(Seconds(0)) : head;
      Synced synced;
      reach(context_, tracker_, newest, step, [&](RouteFinder& routes, const Record& wanted) {
        synced = folder_.update(routes, wanted, std::max(highest, tracker_.highest()), false);
      });
      return synced;
    } catch (...) {
      std::error_code unless_empty;
      if (is_new) fs::remove(folder_.path(), unless_empty);
      throw;
    }
  }

 private:
  StreamContext context_;
  HeadTracker tracker_;
  SyncedFolder folder_;
};

}  // namespace

Synced sync(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, std::optional<int64_t> step) {
  FolderFollower follower(store, folder, options);
  return follower.sync(follower.tracker().current(Seconds(0)), step);
}

void follow(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, const Hooks& hooks,
            const std::function<void(const Synced&)>& synced) {
  FolderFollower follower(store, folder, options);
  uint64_t after = 0;
  std::optional<Version> unannounced;
  repeat_forever(follower.context(), [&] {
    if (const auto head =
            follower.tracker().wait(after, unannounced ? Seconds(0) : HeadTracker::kRound)) {
      const Synced result = follower.sync(*head, std::nullopt);
      after = result.version.sequence;
      unannounced = result.version;
      if (synced) synced(result);
    }
    if (unannounced) run_hooks(hooks, folder, *unannounced);
    unannounced.reset();
  });
}

}  // namespace weightpulse
