#pragma once

#include "stream/fleet/lineage.h"

namespace weightpulse {

/// Checks the workers' reports against what one publisher has committed, whatever the store holds
/// by now. It also tidies expired reports away. Threads may share it.
class ReportChecker {
 public:
  /// `writer` is the publisher's id, as in Record::writer.
  ReportChecker(const StreamContext& context, std::string writer)
      : context_(context), writer_(std::move(writer)), doubts_(context.logger()) {}

  /// Call with the head that the publisher found at its start, and then with each of its commits.
  void note_commit(const Record& record);

  /// Empty if nothing has been published.
  std::vector<WorkerStatus> workers();
  /// Whether `count` live workers hold the publisher's version `sequence` or a newer one; with no
  /// count, one at least, and no worker is behind or died behind.
  /// Throws Conflict if the stream is no longer this publisher's.
  bool have_reached(uint64_t sequence, std::optional<uint64_t> count);

 private:
  std::optional<Record> last_commit() const;
  std::optional<Record> stored_head() const;
  /// Versions before `first` are not proved.
  std::vector<Standing> judge(const std::vector<Report>& reports, const Record& newest,
                              uint64_t first) const;
  /// `last` must have been taken before `head` was read.
  void check_stream_is_own(const std::optional<Record>& last,
                           const std::optional<Record>& head) const;
  /// The publisher's newest record: `last`, or `head` if a commit has landed but is not yet noted.
  Record newest_of(const Record& last, const std::optional<Record>& head) const;

  const StreamContext& context_;
  const std::string writer_;
  OutageLog doubts_;

  mutable BriefMutex mutex_;  ///< Guards the members below.
  std::optional<Record> last_;
  /// The digests of recent commits, whose records a prune may delete while workers still hold them.
  std::map<uint64_t, Digest> digests_;
};

}  // namespace weightpulse
