#include <weightpulse/folder.h>

#include "base/text.h"
#include "stream/read/reader.h"
#include "stream/read/retry.h"
#include "stream/subscribe/folder.h"

namespace weightpulse {
namespace {

class FolderReader {
 public:
  FolderReader(const std::shared_ptr<Store>& store, const fs::path& folder,
               const SubscriberOptions& options)
      : reader_(store, options), folder_(reader_.context(), folder) {
    reader_.keep_to(folder_.note(), concat("delete ", folder_.note_path(), " to follow it"));
  }

  const StreamContext& context() const { return reader_.context(); }

  std::optional<Synced> sync(const Reader::Request& request) {
    FolderHolder holder(folder_);
    std::optional<Reader::Ticket> ticket = reader_.fetch(holder, request);
    if (!ticket) return std::nullopt;
    reader_.commit(*ticket, {});
    return ticket->synced;
  }

 private:
  Reader reader_;
  SyncedFolder folder_;
};

}  // namespace

Synced sync(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, std::optional<int64_t> step) {
  return *FolderReader(store, folder, options)
              .sync({.kind = Reader::Request::kCurrent, .step = step});
}

void follow(const std::shared_ptr<Store>& store, const fs::path& folder,
            const SubscriberOptions& options, const Hooks& hooks,
            const std::function<void(const Synced&)>& synced) {
  FolderReader reader(store, folder, options);
  std::optional<Version> unannounced;
  repeat_forever(reader.context(), [&] {
    if (const auto result =
            reader.sync({.timeout = unannounced ? Seconds(0) : HeadTracker::kRound})) {
      unannounced = result->version;
      if (synced) synced(*result);
    }
    if (unannounced) run_hooks(hooks, folder, *unannounced);
    unannounced.reset();
  });
}

}  // namespace weightpulse
