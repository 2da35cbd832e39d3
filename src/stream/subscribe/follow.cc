#include <weightpulse/folder.h>

#include "base/text.h"
#include "stream/read/reader.h"
#include "stream/read/retry.h"
#include "stream/subscribe/folder.h"

namespace weightpulse {
namespace {

class FolderReader {
 public:
  FolderReader(const std::shared_ptr<Store>& store, const fs::path& folder, FolderOptions options)
      : options_(std::move(options)),
        reader_(store, options_.subscriber, folder),
        folder_(
            reader_.context(), folder,
            options_.as_published ? SyncedFolder::Use::kAsPublished : SyncedFolder::Use::kModel) {
    reader_.keep_to(folder_.note(), concat("delete ", folder_.note_path(), " to follow it"));
  }

  Synced sync_once() {
    return *sync(
        {.kind = Reader::Request::kCurrent, .step = options_.step, .sequence = options_.sequence});
  }

  [[noreturn]] void follow() {
    reader_.warn_while_empty();
    repeat_forever(reader_.context(), [&](Seconds wait) { sync({.timeout = wait}); });
  }

 private:
  /// Also runs any hooks that are owed, before the holder gives up its lock.
  std::optional<Synced> sync(const Reader::Request& request) {
    FolderHolder holder(folder_, options_.in_place);
    std::optional<Reader::Ticket> ticket = reader_.fetch(holder, request);
    if (ticket) {
      reader_.commit(*ticket, {});
      unannounced_ = ticket->synced.version;
      if (options_.synced) options_.synced(ticket->synced);
    } else if (unannounced_) {
      // Another process may have moved the folder on since the hooks failed.
      unannounced_ = holder.lock()->version;
    }
    if (unannounced_) run_hooks(options_.hooks, folder_.path(), *unannounced_);
    unannounced_.reset();
    return ticket ? std::optional(ticket->synced) : std::nullopt;
  }

  const FolderOptions options_;
  Reader reader_;
  SyncedFolder folder_;
  std::optional<Version> unannounced_;
};

}  // namespace

Synced sync_folder(const std::shared_ptr<Store>& store, const fs::path& folder,
                   const FolderOptions& options) {
  return FolderReader(store, folder, options).sync_once();
}

Synced sync(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, std::optional<int64_t> step) {
  return sync_folder(store, folder, {.step = step, .subscriber = options});
}

void follow(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, const Hooks& hooks,
            const std::function<void(const Synced&)>& synced) {
  follow_folder(store, folder, {.synced = synced, .hooks = hooks, .subscriber = options});
}

void follow_folder(const std::shared_ptr<Store>& store, const fs::path& folder,
                   const FolderOptions& options) {
  if (options.step || options.sequence)
    throw InvalidArgument("a step or sequence number names one version, so it cannot be followed");
  FolderReader(store, folder, options).follow();
}

}  // namespace weightpulse
