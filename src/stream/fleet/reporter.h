#pragma once

#include <weightpulse/subscriber.h>

#include "stream/fleet/courier.h"

namespace weightpulse {

/// What one worker says of itself. With no name, it does nothing. Threads may share it.
class Reporter {
 public:
  /// Throws InvalidArgument for a bad name.
  Reporter(const std::shared_ptr<Store>& store, const SubscriberOptions& options);

  /// Until a stream has been seen, nothing is sent: it would create a mistyped folder.
  void note_stream_seen();
  /// A `sequence` of 0 means that it holds none.
  void note_version(const std::string& stream, uint64_t sequence, Seconds pause);
  /// Runs `work`, and notes any error that it throws.
  void watch(const std::function<void()>& work);
  void start();
  void stop();

 private:
  /// Sends the report again if `change` returns true.
  void amend(const std::function<bool()>& change);
  bool post(Board& board);

  const bool is_secret_;
  Report report_;  ///< Guarded by the courier.
  std::optional<Courier> courier_;
};

}  // namespace weightpulse
