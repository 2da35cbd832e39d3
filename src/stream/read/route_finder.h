#pragma once

#include <weightpulse/patch.h>

#include <atomic>

#include "stream/format/download.h"
#include "stream/log/catalog.h"
#include "stream/read/route.h"
#include "tensor/schema.h"

namespace weightpulse {

/// The stream has no anchor yet, and the weights that it starts from are not at hand.
struct NeedsStart : NotFound {
  NeedsStart(const std::string& message, bool is_anchor_coming)
      : NotFound(message), is_coming(is_anchor_coming) {}
  bool is_coming;  ///< The publisher is storing an anchor.
};

/// Finds and downloads routes, reading only as much of the stream's history as each call needs. A
/// finder sees the stream as of one head, and belongs to one thread.
///
/// After a rollback, a cache may hold lost records under numbers that are in use again. Routes go
/// by digests, so any record may offer a link. A version is taken from a record only once the chain
/// of hashes from the head has reached that record.
class RouteFinder {
 public:
  using Needs = std::function<bool(const std::string& tensor, const Cell& range)>;

  /// Without `catalog`, the catalog is read from the store when first needed. If `head` is a tag,
  /// routes take only that tag's links.
  RouteFinder(const StreamContext& context, const Record& head,
              std::optional<Catalog> catalog = {});

  /// Downloads into `area`, and prefers routes that are partly there already. `area` must outlive
  /// the finder.
  void keep_in(DownloadArea& area) { area_ = &area; }
  /// Hints that the route starts at version `sequence`, so the later records are read in one batch.
  void expect_start(uint64_t sequence);
  /// Leaves a link out of later routes.
  void avoid(const StoredLink& link) { history_.unusable.insert(link.object.key); }
  /// Lets later routes take the links of `tag`, if the record is one.
  void add_tag(const Record& tag);
  /// Lets `plan` begin at the stream's start, even with no StreamOptions::start_from.
  void assume_start() { history_.has_start = true; }
  const History& history() const { return history_; }

  /// Reads every retained record that can be read.
  const History& read_all();
  /// Throws the first fault that was worked around, if there was one.
  void throw_any_fault() const;

  /// The record of version `sequence`. Throws the reason if it is not offered or cannot be read.
  const Record& record(uint64_t sequence);
  /// The record of a version. For a tag, later routes may use the tag's links. Throws
  /// NotFound.
  Record find(const VersionSelector& version);

  /// The cheapest route. Throws NotFound, CorruptData or TrustError if there is no route.
  Route plan(const std::optional<Digest>& held, const Version& wanted);
  /// The patches of the cheapest route, avoiding any object that is missing or damaged. Empty if
  /// `held` is already the wanted digest. With `needs`, only the segments that `needs` accepts are
  /// downloaded now, and the patches may be used only while the context lives. All patches but the
  /// first and last are usable only as part of a Chain.
  std::vector<Patch> fetch(const std::optional<Digest>& held, const Version& wanted,
                           const Needs& needs = {});
  /// As `fetch`, but downloads only the index of a large patch from a remote store. Reading such a
  /// patch downloads the chunks that the read needs.
  std::vector<Patch> start_fetch(const std::optional<Digest>& held, const Version& wanted);
  bool is_fetching() const { return !arriving_.empty(); }
  /// Downloads the rest of the patches from `start_fetch`, in order, while other threads may read
  /// them. Returns false if an object proves bad; the next fetch then avoids that object.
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
  /// Checks the record before `chained_` against its successor, and replaces a stale copy.
  void check_predecessor();
  void note_pruned_start();
  /// Throws NeedsStart if the stream's start would lead to `wanted`.
  void throw_if_start_is_needed(const Version& wanted) const;
  /// Sets `start_` to the patches that give the base of `first`, or else rules the start out.
  void open_start(const StoredLink& first);
  void download_missing(const Route& route, const Needs& needs, bool leave_large);
  std::vector<Patch> fetch_route(const std::optional<Digest>& held, const Version& wanted,
                                 const Needs& needs, bool leave_large);
  /// Avoids `link` from now on if `error` is bad data, or else rethrows. Call in a catch
  /// block.
  void strike_out(const StoredLink& link, const Error& error);

  const StreamContext& context_;
  uint64_t newest_;
  uint64_t dense_bytes_;
  History history_;
  uint64_t chained_;  ///< The records from this sequence number to the head are read and checked.
  /// The records up to this sequence number may be from before a rollback; `doubt_` says why.
  uint64_t doubted_ = 0;
  std::exception_ptr doubt_;
  bool has_catalog_;
  uint64_t batch_;
  DownloadArea* area_ = nullptr;
  std::shared_ptr<std::atomic<uint64_t>> downloaded_ = std::make_shared<std::atomic<uint64_t>>(0);
  std::exception_ptr fault_;
  uint64_t missing_record_ = 0;  ///< The number of the missing record that `fault_` is about, or 0.
  std::map<std::string, Patch> patches_;  ///< The patches of the last route, by key.
  std::vector<Patch> start_;
  std::string start_fault_;         ///< Why StreamOptions::start_from was of no use.
  std::vector<Arriving> arriving_;  ///< The links of the last route that are still downloading.
};

}  // namespace weightpulse
