#pragma once

#include <weightpulse/group.h>

#include "base/interrupt.h"
#include "stream/fleet/reporter.h"
#include "stream/read/head_tracker.h"
#include "stream/read/holder.h"
#include "stream/read/repairs.h"

namespace weightpulse {

/// Makes weights follow a stream, on one rank or many; every subscriber uses this class. It handles
/// the head, the checks against rollback and age, routes and downloads, repair and retry, and the
/// staleness of updates. Threads may share a reader that has no group.
class Reader {
 public:
  struct Request {
    enum Kind : uint8_t {
      kNews,     ///< The version, but only if it differs from the committed version.
      kAny,      ///< The version, even if it is the committed one. Nothing if the stream is empty.
      kCurrent,  ///< As kAny, but an empty stream is NotFound.
      kAfresh,   ///< As kAny, as if nothing had been committed.
    };
    Kind kind = kNews;
    Seconds timeout{0};
    VersionSelector version = {};
    /// Once the version is found, the tickets of all earlier fetches are stale.
    bool expires_tickets = false;
    /// `version` is the tag that the reader follows, so the request waits for it to move.
    bool follows_tag = false;
  };
  /// Permission to commit what a holder has prepared. Another commit makes the ticket stale.
  struct Ticket {
    Synced synced;
    uint64_t epoch = 0;  ///< The Reader's epoch at the fetch. 0 is always stale.
    std::string stream = {};
  };

  /// Downloads are kept in `folder`, unless the options name another. Every rank of any `group`
  /// makes the same fetches, and only the first rank reports.
  Reader(std::shared_ptr<Store> store, SubscriberOptions options, const fs::path& folder = {},
         std::shared_ptr<Group> group = nullptr);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { stop_download(); }

  const StreamContext& context() const { return context_; }
  /// Accepts only the stream of `note`, and no version older than the note's highest. `remedy`
  /// tells the user how to accept another stream.
  void keep_to(const Holder::Note& note, std::string remedy);
  void warn_while_empty() { tracker_.warn_while_empty(); }
  void spare_memory() { downloads_.spare_memory(); }
  /// Attaches `holder` to the newest version, if there is one, and prepares nothing.
  void attach(Holder& holder);

  /// Has `holder` prepare a version, by the cheapest route from the holder's weights. Once the
  /// request's timeout has passed, the call does not wait for a store that is unavailable.
  std::optional<Ticket> fetch(Holder& holder, Request request);
  /// Stops any background download, and the worker's reports until the next fetch.
  void stop_download();
  /// Calls `write`, if given; `version()` is empty until `write` returns. Throws Conflict first if
  /// the ticket is stale. A fetch that is reading the weights gives way, and starts again.
  void commit(Ticket& ticket, const std::function<void()>& write);
  /// Reports the ticket's version to the fleet. Call once every rank has committed and any hooks
  /// have run.
  void announce(const Ticket& ticket);
  Reporter& reporter() { return reporter_; }
  /// Clears `version()`, and makes every ticket stale. Returns the new epoch.
  uint64_t forget();
  /// What was last committed. Empty at first, and once the weights are found altered.
  std::optional<Version> version() const;

 private:
  enum class Use : uint8_t { kNone, kReading, kWriting };
  class Using;
  // These two classes are in fetch.cc.
  class Fetch;
  class Attempt;
  /// Thrown to end an attempt because a commit has changed the weights, or is about to.
  struct Overtaken : std::exception {};

  /// The version and the epoch, once no commit is under way.
  std::pair<std::optional<Version>, uint64_t> settled();
  /// Runs work that reads the weights of `epoch`. A commit ends that work with Overtaken.
  void read_weights(uint64_t epoch, const std::function<void()>& work);
  /// Call with `mutex_` held. Throws in a child that was forked while the weights were in use.
  void check_not_abandoned() const;
  /// Whether the last ticket may still be committed.
  bool expects_commit() const;

  const std::shared_ptr<Group> group_;
  const std::string followed_tag_;
  Reporter reporter_;
  const StreamContext context_;
  Mutex fetching_;  ///< Guards the members down to `offered_epoch_`.
  HeadTracker tracker_;
  DownloadArea downloads_;
  OutageLog delays_;
  Repairs repairs_;
  Repairs host_copy_repairs_;
  uint64_t offered_epoch_ = 0;  ///< The epoch of the last ticket.
  std::atomic<bool> is_awaiting_news_ = false;

  mutable BriefMutex mutex_;  ///< Guards the members below.
  BriefCondition changed_;
  Use use_ = Use::kNone;
  int using_process_ = 0;  ///< The id of the process that `use_` and `waiting_commits_` belong to.
  std::atomic<int> waiting_commits_ = 0;
  std::optional<Version> version_;
  uint64_t epoch_ = 1;  ///< Rises whenever earlier tickets become stale, as at each commit.
};

}  // namespace weightpulse
