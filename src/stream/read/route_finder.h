#pragma once

#include <weightpulse/patch.h>

#include <atomic>

#include "stream/format/download.h"
#include "stream/log/catalog.h"
#include "stream/read/route.h"
#include "tensor/schema.h"

namespace weightpulse {

/// Reads as much of a stream's history as its questions need, and downloads routes through it.
/// It sees the stream as of one head, and belongs to one thread.
///
/// After a rollback, a cache may hold lost records under numbers that are in use again. Routes go
/// by digests, so any record may offer a link. A version is taken from a record only once the
/// chain of hashes from the head has reached it.
class RouteFinder {
 public:
  using Needs = std::function<bool(const std::string& tensor, const Cell& range)>;

  /// Reads the catalog when it is first needed, unless it is given one.
  RouteFinder(const StreamContext& context, const Record& head,
              std::optional<Catalog> catalog = {});

  /// Downloads into `area`, and prefers routes of which that holds much. It must outlive this.
  void keep_in(DownloadArea& area) { area_ = &area; }
  /// A hint that lets the records after version `sequence` be read in one round.
  void expect_start(uint64_t sequence);
  /// Leaves a link out of later routes.
  void avoid(const StoredLink& link) { history_.unusable.insert(link.object.key); }
  const History& history() const { return history_; }

  /// Every retained record, as far as they can be read.
  const History& read_all();
  /// The first fault that was worked around, if any, is thrown.
  void throw_any_fault() const;

  /// Throws the reason if that version is not offered or cannot be read.
  const Record& record(uint64_t sequence);
  /// The record of a version. After a tag, routes may take that tag's anchor. Throws NotFound.
  Record find(const VersionSelector& version);

  /// Throws NotFound, CorruptData or TrustError if there is no way.
  Route plan(const std::optional<Digest>& held, const Version& wanted);
  /// The patches of the cheapest route, going round any object that is missing or damaged.
  /// Empty if `held` is already what is wanted.
  /// With `needs`, only the segments that it accepts are downloaded now, and the patches may be
  /// used only while the context lives. Those in the middle serve only as part of the Chain.
  std::vector<Patch> fetch(const std::optional<Digest>& held, const Version& wanted,
                           const Needs& needs = {});
  /// As `fetch`, but of a large patch from afar only the index has come. Reading it fetches more.
  std::vector<Patch> start_fetch(const std::optional<Digest>& held, const Version& wanted);
  bool is_fetching() const { return !arriving_.empty(); }
  /// Downloads the rest of those, in order, while other threads may read them. Returns false if an
  /// object proves bad; the next fetch then goes round it.
  bool finish_fetch();
  uint64_t downloaded() const { return *downloaded_; }

  /// Lets later routes take a link that was just added.
  void add_link(const StoredLink& link) { history_.catalog.links.push_back(link); }

 private:
  struct Arriving {
    StoredLink link;
    std::vector<Downloaded> objects;
  };

  const Record& find_step(int64_t step);
  void load_catalog();
  /// Reads up to `count` records that are still unknown, from `last` down.
  void read_records(uint64_t last, uint64_t count);
  /// Reads and checks every retained record between the head and version `sequence`.
  void read_chain(uint64_t sequence);
  /// Checks the record below `chained_` against its successor, and replaces a stale copy.
  void check_predecessor();
  void note_pruned_start();
  void download_missing(const Route& route, const Needs& needs, bool leave_large);
  std::vector<Patch> fetch_route(const std::optional<Digest>& held, const Version& wanted,
                                 const Needs& needs, bool leave_large);
  /// From a handler.
  void strike_out(const StoredLink& link, const Error& error);

  const StreamContext& context_;
  uint64_t newest_;
  History history_;
  uint64_t chained_;  ///< The records from this one to the head have been read and checked.
  /// The records from this one down may be of a lost history, as `doubt_` says.
  uint64_t doubted_ = 0;
  std::exception_ptr doubt_;
  bool has_catalog_;
  uint64_t batch_;
  DownloadArea* area_ = nullptr;
  std::shared_ptr<std::atomic<uint64_t>> downloaded_ = std::make_shared<std::atomic<uint64_t>>(0);
  std::exception_ptr fault_;
  uint64_t missing_record_ = 0;           ///< The one that `fault_` is about, if any.
  std::map<std::string, Patch> patches_;  ///< Of the last route, by key.
  std::vector<Arriving> arriving_;        ///< Those among them that have yet to come.
};

}  // namespace weightpulse
