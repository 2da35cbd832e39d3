#pragma once

#include "stream/fleet/worker_registry.h"
#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// How a report names a digest. Reports are not encrypted, so with a secret it is a keyed hash.
std::string reported_digest(const Keyring& keyring, const Digest& digest);

/// The records of those `sequences` that the store can still give, in the same order.
std::vector<Record> read_kept_records(const StreamContext& context, const std::string& stream,
                                      const std::vector<uint64_t>& sequences);

/// The versions against which reports are checked. A sequence number alone proves nothing, since a
/// store that is rolled back gives it out again.
struct Lineage {
  /// It knows only the digest of `head`.
  Lineage(const Keyring& keyring, const Record& head);

  /// Adds the digests that it lacks for `reports`, of the versions from `first` to `last` that the
  /// store still has.
  void read_digests(const StreamContext& context, const std::vector<Report>& reports,
                    uint64_t first = 1, uint64_t last = UINT64_MAX);

  std::string stream;
  uint64_t newest;
  std::map<uint64_t, std::string> digests;  ///< By sequence number, as reports name them.
};

/// What the reports under one name come to.
struct Standing {
  WorkerStatus worker;
  /// Its sequence number, if its digest is known to be that version's. Otherwise 0.
  uint64_t proved = 0;
  /// Why it may count for less than a worker has reported. The worker's `error` starts with this.
  std::string doubt = {};
};

/// One for each name, in natural order. Workers that share a name count as the one that is furthest
/// behind. With no `lineage`, nothing is proved, and lags count from the furthest worker.
std::vector<Standing> judge_reports(const std::vector<Report>& reports, const Lineage* lineage);
std::vector<WorkerStatus> workers_of(const std::vector<Standing>& standings);

}  // namespace weightpulse
