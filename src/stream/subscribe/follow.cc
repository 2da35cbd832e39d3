#include <weightpulse/folder.h>

#include "base/text.h"
#include "checkpoint/gguf_model.h"
#include "stream/log/tags.h"
#include "stream/read/reader.h"
#include "stream/read/retry.h"
#include "stream/subscribe/folder.h"
#include "stream/subscribe/gguf_file.h"
#include "stream/subscribe/hooks.h"

namespace weightpulse {
namespace {

/// The GGUF file that `target` names. Empty if `target` names a folder.
std::optional<fs::path> gguf_target(const fs::path& target) {
  const fs::path path = local_path(target);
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
    const fs::path next = folder_.next_note_path();
    reader_.keep_to(folder_.note(),
                    concat("delete ", folder_.note_path(),
                           is_present(next) ? concat(" and ", next) : "", " to follow it"));
    if (is_low_memory()) {
      reader_.context().store().limit_connections(1);
      reader_.spare_memory();
    }
    reader_.reporter().stand_for(path());
  }

  Synced sync_once() {
    return *sync({.kind = Reader::Request::kCurrent, .version = options_.version});
  }

  [[noreturn]] void follow() {
    reader_.warn_while_empty();
    repeat_forever(reader_.context(), [&](Seconds wait) { sync({.timeout = wait}); });
  }

 private:
  /// A device that patches a GGUF file in place has its memory full of the model, and each thread
  /// and connection takes several megabytes more.
  bool is_low_memory() const {
    return gguf_ && options_.in_place && options_.subscriber.stream.execution.threads == 0;
  }
  SubscriberOptions subscriber_options() const {
    SubscriberOptions options = options_.subscriber;
    if (is_low_memory()) options.stream.execution.threads = 1;
    return options;
  }
  const fs::path& path() const { return gguf_ ? *gguf_ : folder_.path(); }

  /// Runs the hook that comes before a write, at most once for each sync. A hook that hard-links or
  /// touches the files makes the sync start again, so repeating the hook would never end.
  void drain() {
    if (is_drained_) return;
    run_hook_before(options_.hooks, path());
    is_drained_ = are_hooks_owed_ = true;
  }
  FileWriting writing() {
    return {options_.in_place, [this] { drain(); }};
  }

  void run_hooks_after(const Version& version) {
    is_drained_ = false;
    reader_.reporter().watch([&] { run_hooks(options_.hooks, path(), version); });
    are_hooks_owed_ = false;
    reader_.announce(last_ticket_);
  }

  /// Whether the files have the digest of their note. A hook may fail for hours, so files that
  /// have not changed since the last call are not read again.
  bool is_proved(const SyncedFolder::Note& note) {
    if (!note.version) return false;
    try {
      const auto files = gguf_ ? std::make_unique<CheckpointFiles>(*gguf_)
                               : std::make_unique<CheckpointFiles>(path(), note.weights_names);
      Schema trained = files->schema();
      if (std::erase_if(trained, [&](auto& each) { return note.untrained.contains(each.name); }) !=
          0)
        files->show_only(trained);
      if (files->stamps() != scanned_.first)
        scanned_ = {files->stamps(), scan(*files, reader_.context().execution())};
      return scanned_.second == note.version->digest;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIoError || error.kind() == ErrorKind::kCancelled) throw;
      return false;
    }
  }

  /// Runs any hooks that have yet to succeed, without using the store. The files may have changed
  /// since they were written, so the hooks run only if the files still hold the noted version.
  void run_owed_hooks(FileHolder& holder) {
    if (!are_hooks_owed_) return;
    holder.lock();
    const SyncedFolder::Note note = folder_.note();
    const bool is_whole = is_proved(note);
    if (!is_whole || note.version != reader_.version()) reader_.forget();
    if (is_whole) run_hooks_after(*note.version);
    are_hooks_owed_ = false;
  }

  /// Completes an interrupted write in place without the store, which may be unavailable for long.
  /// A GGUF file does not load until that write has ended.
  void recover_gguf() {
    if (!gguf_ || !is_present(folder_.journal_path())) return;
    GgufHolder holder(*gguf_, folder_, writing());
    holder.recover();
    run_owed_hooks(holder);
  }

  /// One try at a sync. The hooks run before the holder releases its lock.
  std::optional<Synced> try_sync(const Reader::Request& request) {
    recover_gguf();
    std::unique_ptr<FileHolder> holder;
    if (gguf_) {
      holder = std::make_unique<GgufHolder>(*gguf_, folder_, writing());
    } else {
      holder = std::make_unique<FolderHolder>(folder_, writing());
    }
    std::optional<Reader::Ticket> ticket;
    // The fleet must not count on a version that the files no longer hold.
    const auto forget_if_lost = [&] {
      if (holder->has_found_damage() || folder_.is_unfinished()) reader_.forget();
    };
    try {
      ticket = reader_.fetch(*holder, request);
    } catch (...) {
      forget_if_lost();
      throw;
    }
    if (!ticket) {
      forget_if_lost();
      run_owed_hooks(*holder);
      return std::nullopt;
    }
    reader_.commit(*ticket, {});
    are_hooks_owed_ = true;
    last_ticket_ = *ticket;
    if (options_.synced) options_.synced(ticket->synced);
    run_hooks_after(ticket->synced.version);
    return ticket->synced;
  }

  /// Syncs, and starts again if another program changes the files before they are written.
  std::optional<Synced> sync(const Reader::Request& request) {
    constexpr int kMaxTries = 3;
    is_drained_ = false;
    for (int tries = 1;; ++tries) {
      try {
        return try_sync(request);
      } catch (const FilesChanged&) {
        reader_.forget();
        if (tries == kMaxTries) throw;
      }
    }
  }

  const FolderOptions options_;
  const std::optional<fs::path> gguf_;
  Reader reader_;
  SyncedFolder folder_;
  bool is_drained_ = false;
  /// The hooks must still run: a version was written, or a drained server is waiting for them.
  bool are_hooks_owed_ = false;
  Reader::Ticket last_ticket_;
  std::pair<std::vector<FileStamp>, Digest> scanned_;
};

}  // namespace

Synced sync(const std::shared_ptr<Store>& store, const fs::path& folder,
            const FolderOptions& options) {
  return FolderReader(store, folder, options).sync_once();
}

void follow(const std::shared_ptr<Store>& store, const fs::path& folder,
            const FolderOptions& options) {
  if (options.version.step || options.version.sequence)
    throw InvalidArgument("a step or sequence number names one version, so it cannot be followed");
  FolderOptions following = options;
  if (options.version.tag) following.subscriber.tag = tag_name(tag_key(*options.version.tag));
  FolderReader(store, folder, following).follow();
}

}  // namespace weightpulse
