#pragma once

#include <weightpulse/subscriber.h>

#include "stream/log/commit_log.h"

namespace weightpulse {

/// Follows the head for one reader. It never goes backwards, and never to another stream.
class HeadTracker {
 public:
  /// How long one round of an endless loop waits for news.
  static constexpr Seconds kRound{20};

  HeadTracker(const StreamContext& context, std::optional<Seconds> max_age)
      : context_(context), max_age_(max_age) {}

  /// Takes in what another process saw, unless that was another stream than the one followed here.
  void remember(const std::string& stream, uint64_t sequence);
  /// Tells the user how to accept another stream.
  void set_remedy(std::string remedy) { remedy_ = std::move(remedy); }
  uint64_t highest() const { return highest_; }

  /// The newest record, as soon as it is later than `after`; empty once `timeout` has passed.
  /// A head that is older than one seen before counts as no news.
  std::optional<Record> wait(uint64_t after, Seconds timeout);

  /// The newest record, waiting up to `timeout` for a stream to begin. Throws NotFound. If the
  /// head has gone backwards, it throws TrustError, unless nothing is signed and the newer record
  /// is at hand: a stale cache then just delays us.
  Record current(Seconds timeout);

 private:
  void take(std::optional<Bytes> sealed);
  void check_age(const Record& record) const;
  std::string describe_rollback() const;

  const StreamContext& context_;
  std::optional<Seconds> max_age_;
  std::string remedy_ = "start a new subscriber to follow it";
  std::string stream_;
  uint64_t highest_ = 0;
  uint64_t offered_ = 0;
  std::optional<Bytes> sealed_;
  std::optional<Record> newest_;
};

}  // namespace weightpulse
