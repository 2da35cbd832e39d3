#pragma once

#include <weightpulse/subscriber.h>

#include "stream/log/commit_log.h"

namespace weightpulse {

/// Follows the head for one reader. It never goes backwards, and never to another stream.
class HeadTracker {
 public:
  HeadTracker(const StreamContext& context, std::optional<Seconds> max_age);

  /// Takes in what another process saw, unless that was another stream than the one followed here.
  /// `held` is the version that it left.
  void remember(const std::string& stream, uint64_t sequence, const std::optional<Version>& held);
  /// Tells the user how to accept another stream.
  void set_remedy(std::string remedy) { remedy_ = std::move(remedy); }
  /// For an endless loop, which would otherwise wait on a mistyped URL in silence.
  void warn_while_empty() { emptiness_.emplace(context_.logger()); }
  /// Throws TrustError if `version` is too old to be the newest, or dated too far ahead.
  void check_age(const Version& version) const;
  uint64_t highest() const { return highest_; }

  /// The newest record, as soon as it is later than `after`; empty once `timeout` has passed.
  /// Version `after` itself is news if its digest is not `held`. A head that is older than one seen
  /// before counts as no news, but throws TrustError if a trainer has gone on from there.
  std::optional<Record> wait(uint64_t after, Seconds timeout,
                             const std::optional<Digest>& held = {});

  /// The newest record, waiting up to `timeout` for a stream to begin. Throws NotFound. If the
  /// head has gone backwards, it throws TrustError, unless nothing is signed and the newer record
  /// is at hand: a stale cache then just delays us.
  Record current(Seconds timeout);

 private:
  void take(std::optional<Bytes> sealed);
  bool has_diverged(const Record& offered) const;
  std::string describe_rollback() const;

  const StreamContext& context_;
  std::optional<Seconds> max_age_;
  std::string remedy_ = "start a new subscriber to follow it";
  std::optional<OutageLog> emptiness_;
  std::string stream_;
  uint64_t highest_ = 0;
  std::optional<double> highest_time_;  ///< When that was committed, if it is known.
  uint64_t offered_ = 0;
  std::optional<Bytes> sealed_;
  std::optional<Record> newest_;
};

}  // namespace weightpulse
