#pragma once

#include <list>

#include "base/interrupt.h"
#include "base/outage_log.h"
#include "store/stores.h"

namespace weightpulse {

// A store calls these functions to tell the MonitoredStore that called it, if any, what happens
// during the call. They act on the current thread's call.

/// Bytes have moved.
void note_progress();
/// A request was answered, though the call goes on.
void note_answer();
/// A try has failed, and another will follow.
void note_retry(const std::string& cause);
/// The server may stay silent for `wait` without being at fault, as in a long poll.
void expect_silence(Seconds wait);

/// Passes calls to an inner store, and tracks whether the inner store is answering. Logs each
/// outage once, and also its end. Tells a 403 that means "no such key" from a 403 that means "no
/// access".
class MonitoredStore final : public Store {
 public:
  /// A shorter outage is not logged.
  static constexpr Seconds kBriefOutage{1};
  static constexpr unsigned kConnections = 8;

  MonitoredStore(std::shared_ptr<Store> inner, const Warn& warn);

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override;
  void put(const std::string& key, const Blob& bytes) override;
  bool create(const std::string& key, const Blob& bytes) override;
  void remove(const std::string& key) override;
  std::vector<std::string> list(const std::string& folder) override;
  /// Watches the head. Until a head has been read, a 403 counts as "no head yet", with a warning.
  std::optional<Bytes> watch(const std::string& key, uint64_t limit,
                             const std::optional<Bytes>& known, Seconds timeout) override;
  std::string name() const override { return inner_->name(); }
  bool is_local() const override { return inner_->is_local(); }

  /// The inner store, for callers that may outlive this MonitoredStore.
  const std::shared_ptr<Store>& inner() const { return inner_; }

  /// How many connections to spend on a large download.
  unsigned connections() const { return connections_; }
  /// Sets `connections()`. Call it before any download starts.
  void limit_connections(unsigned most) { connections_ = most; }
  /// How many connections to spend on `count` small reads. A store that has answered quickly gains
  /// little from several, and many workers that are a little behind would all open theirs at once.
  unsigned connections_for(uint64_t count) const;

  /// How long the store has been failing or silent; zero if it answers. Logs the outage once it has
  /// lasted kBriefOutage.
  Seconds time_unavailable();
  /// Records a failure, for a caller that will retry by itself.
  void note_failure(const std::string& cause);
  /// Logs any outage now, however brief, and returns whether there is one.
  bool report_outage();
  /// A message that says what is wrong. Meaningful only while the store is unavailable.
  std::string describe_outage() const;
  /// The 403 that `watch` is waiting out, if any.
  std::optional<std::string> refusal() const;

  class Call;

 private:
  struct Read {
    Clock::time_point started;
    Clock::time_point due;  ///< The read may stay silent until this time.
  };

  template <typename Body>
  auto monitored(std::optional<uint64_t> bytes_to_read, Body body);

  const std::shared_ptr<Store> inner_;
  unsigned connections_ = kConnections;
  OutageLog outages_;
  OutageLog refusals_;
  std::atomic<bool> has_read_head_ = false;

  mutable BriefMutex mutex_;  ///< Guards the members below.
  std::list<Read> reads_;
  Clock::time_point progressed_;
  Seconds last_duration_{0};
  Seconds least_duration_ = Seconds::max();
  std::optional<Clock::time_point> failing_since_;
  std::string cause_;
  std::optional<std::string> refusal_;
};

}  // namespace weightpulse
