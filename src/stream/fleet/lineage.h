#pragma once

#include "stream/fleet/worker_registry.h"
#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// A digest as a report gives it. Reports are not encrypted, so with a secret this is a keyed hash.
std::string reported_digest(const Keyring& keyring, const Digest& digest);

/// The records of those `sequences` that the store can still give, in the same order.
std::vector<Record> read_kept_records(const StreamContext& context, const std::string& stream,
                                      const std::vector<uint64_t>& sequences);

/// The versions against which reports are checked. A sequence number alone proves nothing, since a
/// store that is rolled back gives the number out again.
struct Lineage {
  /// A new lineage knows only the digest of `head`.
  Lineage(const Keyring& keyring, const Record& head);

  /// Reads the missing digests that `reports` call for, among the versions from `first` to `last`
  /// that the store still has.
  void read_digests(const StreamContext& context, const std::vector<Report>& reports,
                    uint64_t first = 1, uint64_t last = UINT64_MAX);

  std::string stream;
  uint64_t newest;
  std::map<uint64_t, std::string> digests;  ///< By sequence number, as reports name them.
};

/// The verdict on the reports under one worker name.
struct Standing {
  WorkerStatus worker;
  /// The worker's sequence number, if its reported digest is that version's. Otherwise 0.
  uint64_t proved = 0;
  /// Why the worker may count for less than it has reported. `worker.error` starts with this text.
  std::string doubt = {};
};

/// A Standing for each name, in natural order. Workers that share a name count as the one that is
/// furthest behind. With no `lineage`, nothing is proved, and lags count from the most advanced
/// worker.
std::vector<Standing> judge_reports(const std::vector<Report>& reports, const Lineage* lineage);
std::vector<WorkerStatus> workers_of(const std::vector<Standing>& standings);

}  // namespace weightpulse
