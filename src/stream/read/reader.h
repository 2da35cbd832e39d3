#pragma once

#include "base/interrupt.h"
#include "stream/fleet/reporter.h"
#include "stream/read/head_tracker.h"
#include "stream/read/holder.h"
#include "stream/read/repairs.h"

namespace weightpulse {

/// The one way in which weights follow a stream. It owns the head, the checks against rollback and
/// age, routes and downloads, repair and retry, and the staleness of updates. Threads may share it.
class Reader {
 public:
  struct Request {
    enum Kind : uint8_t {
      kNews,     ///< Nothing, unless the version differs from the committed one.
      kCurrent,  ///< The version, even if it is the committed one. Throws if there is none.
      kAfresh,   ///< As kNews, as if nothing had been committed.
    };
    Kind kind = kNews;
    Seconds timeout{0};
    /// One of these names a version other than the newest.
    std::optional<int64_t> step = {};
    std::optional<uint64_t> sequence = {};
    std::optional<std::string> tag = {};

    /// Whether "nothing new" is a fair answer while the store is away.
    bool is_poll() const { return kind == kNews && !sequence; }
  };
  /// Entitles what a holder has prepared to be committed, until another commit comes first.
  struct Ticket {
    Synced synced;
    uint64_t epoch = 0;  ///< 0 is never current.
    std::string stream = {};
  };

  /// Downloads are kept in `folder`, unless the options name another.
  Reader(std::shared_ptr<Store> store, SubscriberOptions options, const fs::path& folder = {});
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { stop_download(); }

  const StreamContext& context() const { return context_; }
  /// Keeps to the stream of `note`, and never goes below what it has seen. `remedy` tells the user
  /// how to accept another stream.
  void keep_to(const Holder::Note& note, std::string remedy);
  void warn_while_empty() { tracker_.warn_while_empty(); }
  void spare_memory() { downloads_.spare_memory(); }
  /// Only attaches `holder` to the newest version, if there is one.
  void attach(Holder& holder);

  /// Has `holder` prepare a version, by the cheapest route from the bytes that it holds.
  /// Past its timeout, it does not wait for a store that is away.
  std::optional<Ticket> fetch(Holder& holder, const Request& request);
  /// Also ends the reports, until the next fetch.
  void stop_download();
  /// Calls any `write`, and holds no version until that returns. Throws Conflict first if the
  /// ticket is stale. A fetch that is reading the weights gives way, and starts again.
  void commit(Ticket& ticket, const std::function<void()>& write);
  /// Tells the fleet of a commit, once every rank has made it and any hooks have run.
  void announce(const Ticket& ticket);
  Reporter& reporter() { return reporter_; }
  /// Holds no version from now on, and makes every ticket stale.
  void forget();
  /// What was last committed. Empty at first, and once the weights are found altered.
  std::optional<Version> version() const;

 private:
  enum class Use : uint8_t { kNone, kReading, kWriting };
  class Using;
  class Attempt;
  using Routes = std::shared_ptr<RouteFinder>;

  /// The version and the epoch, once no commit is under way.
  std::pair<std::optional<Version>, uint64_t> settled();
  /// With the mutex held. Throws in a child that was forked while the weights were in use.
  void check_not_abandoned() const;
  /// Whether the last ticket may still be committed.
  bool expects_commit() const;
  std::optional<Ticket> fetch_in_time(Holder& holder, const Request& request);
  std::optional<Ticket> fetch_locked(Holder& holder, const Request& request);
  std::optional<Record> wait_for_head(uint64_t after, Seconds timeout,
                                      const std::optional<Digest>& held = {});
  Record current_head(Seconds timeout);
  std::optional<Record> await_head(const Request& request);
  /// Whether the stream now has other weights under the number of `held`, as after a rollback.
  bool is_replaced(const Version& held, const Record& head);
  /// Calls `attempt` with the record to reach, again for a few seconds if an object is missing.
  void reach(Record head, const Request& request,
             const std::function<void(const Routes&, const Record&)>& attempt);

  Reporter reporter_;
  const StreamContext context_;
  Mutex fetching_;  ///< Guards the next five.
  HeadTracker tracker_;
  DownloadArea downloads_;
  TroubleLog relay_outages_;
  Repairs repairs_;
  uint64_t offered_epoch_ = 0;  ///< Of the last ticket.
  std::atomic<bool> is_awaiting_news_ = false;

  mutable BriefMutex mutex_;  ///< Guards the rest.
  BriefCondition changed_;
  Use use_ = Use::kNone;
  int using_process_ = 0;  ///< That of the use, and of the waiting commits.
  std::atomic<int> waiting_commits_ = 0;
  std::optional<Version> version_;
  uint64_t epoch_ = 1;  ///< Counts what has been done to the weights.
};

}  // namespace weightpulse
