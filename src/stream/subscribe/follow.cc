#include <weightpulse/folder.h>

#include "base/text.h"
#include "checkpoint/gguf_model.h"
#include "stream/read/reader.h"
#include "stream/read/retry.h"
#include "stream/subscribe/folder.h"
#include "stream/subscribe/gguf_file.h"
#include "stream/subscribe/hooks.h"

namespace weightpulse {
namespace {

/// The GGUF file that `target` names, if it is no folder.
std::optional<fs::path> gguf_target(const fs::path& target) {
  const fs::path path = expand_home(target);
  return has_gguf_name(path) && !is_folder(path) ? std::optional(fs::absolute(path)) : std::nullopt;
}

class FolderReader {
 public:
  FolderReader(const std::shared_ptr<Store>& store, const fs::path& target, FolderOptions options)
      : options_(std::move(options)),
        gguf_(gguf_target(target)),
        reader_(store, subscriber_options(), gguf_ ? state_folder_of(*gguf_) : target),
        folder_(
            reader_.context(), gguf_ ? state_folder_of(*gguf_) : target,
            options_.as_published ? SyncedFolder::Use::kAsPublished : SyncedFolder::Use::kModel) {
    reader_.keep_to(folder_.note(), concat("delete ", folder_.note_path(), " to follow it"));
    reader_.reporter().stand_for(path());
    if (is_frugal()) reader_.context().store().limit_connections(1);
  }

  Synced sync_once() {
    return *sync({.kind = Reader::Request::kCurrent,
                  .step = options_.step,
                  .sequence = options_.sequence,
                  .tag = options_.tag});
  }

  [[noreturn]] void follow() {
    reader_.warn_while_empty();
    repeat_forever(reader_.context(), [&](Seconds wait) { sync({.timeout = wait}); });
  }

 private:
  /// A device that patches a GGUF file in place has its memory full of that, and each thread and
  /// connection takes several megabytes.
  bool is_frugal() const {
    return gguf_ && options_.in_place && options_.subscriber.stream.execution.threads == 0;
  }
  SubscriberOptions subscriber_options() const {
    SubscriberOptions options = options_.subscriber;
    if (is_frugal()) options.stream.execution.threads = 1;
    return options;
  }
  const fs::path& path() const { return gguf_ ? *gguf_ : folder_.path(); }

  std::unique_ptr<Holder> make_holder() {
    const FileWriting writing = {options_.in_place,
                                 [this] { run_hook_before(options_.hooks, path()); }};
    if (!gguf_) return std::make_unique<FolderHolder>(folder_, writing);
    auto holder = std::make_unique<GgufHolder>(*gguf_, folder_, writing);
    // The file does not load until its write has ended, and the link may be down for long.
    if (is_present(journal_path(folder_.path()))) holder->lock();
    return holder;
  }

  /// Also runs any hooks that are owed, before the holder gives up its lock.
  std::optional<Synced> sync(const Reader::Request& request) {
    const std::unique_ptr<Holder> holder = make_holder();
    std::optional<Reader::Ticket> ticket = reader_.fetch(*holder, request);
    if (ticket) {
      reader_.commit(*ticket, {});
      unannounced_ = ticket->synced.version;
      last_ticket_ = *ticket;
      if (options_.synced) options_.synced(ticket->synced);
    } else if (unannounced_) {
      // Another process may have moved the folder on since the hooks failed.
      unannounced_ = holder->lock()->version;
    }
    if (unannounced_) {
      reader_.reporter().watch([&] { run_hooks(options_.hooks, path(), *unannounced_); });
      reader_.announce(last_ticket_);
    }
    unannounced_.reset();
    return ticket ? std::optional(ticket->synced) : std::nullopt;
  }

  const FolderOptions options_;
  const std::optional<fs::path> gguf_;
  Reader reader_;
  SyncedFolder folder_;
  std::optional<Version> unannounced_;
  Reader::Ticket last_ticket_;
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
  if (options.step || options.sequence || options.tag)
    throw InvalidArgument(
        "a tag, step or sequence number names one version, so it cannot be followed");
  FolderReader(store, folder, options).follow();
}

}  // namespace weightpulse
