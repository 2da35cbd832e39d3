#pragma once

#include <weightpulse/subscriber.h>

#include "stream/log/commit_log.h"

namespace weightpulse {

/// Follows the head for one reader, never going back to an older version or to another stream.
class HeadTracker {
 public:
  HeadTracker(const StreamContext& context, std::optional<Seconds> max_age);

  /// Records that another process saw version `sequence`, unless `stream` is not the stream
  /// followed here. `held` is the version that the process left in the weights.
  void remember(const std::string& stream, uint64_t sequence, const std::optional<Version>& held);
  /// Records the moves of tags that another process saw, unless `stream` is not followed here.
  void remember_moves(const std::string& stream, const std::map<std::string, uint64_t>& moves);
  /// Whether a later move of `tag` was seen before. Warns if so.
  bool is_outdated(const Record& tag) const;
  /// Records the move, if the record is a tag. Throws TrustError if a later move was seen before.
  void note_move(const Record& tag);
  /// Sets the advice, given in errors, on how to accept another stream.
  void set_remedy(std::string remedy) { remedy_ = std::move(remedy); }
  /// Turns on a warning that the stream is empty. An endless loop would otherwise wait on a
  /// mistyped URL in silence.
  void warn_while_empty() { emptiness_.emplace(context_.logger()); }
  /// Throws TrustError if `version` is too old to be the newest, or dated too far ahead.
  void check_age(const Version& version) const;
  uint64_t highest() const { return highest_; }

  /// The newest record, as soon as it is later than `after`; empty once `timeout` has passed.
  /// Version `after` itself is returned if its digest is not `held`. A head that is older than one
  /// seen before is ignored, but throws TrustError if a trainer has published since the rollback.
  std::optional<Record> wait(uint64_t after, Seconds timeout,
                             const std::optional<Digest>& held = {});

  /// The newest record, waiting up to `timeout` for a stream to begin. Throws NotFound. Throws
  /// TrustError if the head has gone backwards, unless signatures are not checked and the newer
  /// record is still in memory: a stale cache then only causes a delay.
  Record current(Seconds timeout);

 private:
  void take(std::optional<Bytes> sealed);
  bool has_diverged(const Record& offered) const;
  std::string describe_rollback() const;
  TrustError earlier_move(const Record& tag) const;

  const StreamContext& context_;
  std::optional<Seconds> max_age_;
  std::string remedy_ = "start a new subscriber to follow it";
  std::optional<OutageLog> emptiness_;
  std::string stream_;
  uint64_t highest_ = 0;
  std::optional<double> highest_time_;  ///< When version `highest_` was committed, if known.
  uint64_t offered_ = 0;
  std::optional<Bytes> sealed_;
  std::optional<Record> newest_;
  std::map<std::string, uint64_t> moves_;  ///< The highest move that was seen of each tag.
};

}  // namespace weightpulse
