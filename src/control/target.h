#pragma once

#include "control/settings.h"
#include "stream/fleet/reporter.h"
#include "stream/read/head_tracker.h"

namespace weightpulse {

/// A stream that an updater watches, and reports to. One thread at a time may use it.
class WatchedStream {
 public:
  /// `settings` are those of a subscriber, and `granted` is the caller's share in them.
  WatchedStream(const nlohmann::json& settings, nlohmann::json granted, const std::string& name,
                const Warn& warn);
  WatchedStream(const WatchedStream&) = delete;
  WatchedStream& operator=(const WatchedStream&) = delete;
  ~WatchedStream() { reporter_.stop(); }

  const nlohmann::json& granted() const { return granted_; }
  const StreamContext& context() const { return context_; }
  Reporter& reporter() { return reporter_; }
  /// The newest sequence number that was seen. Any thread may call this.
  uint64_t newest() const { return newest_; }

  /// Waits up to `patience` for the version to appear. Throws NotFound.
  Record find(const VersionSelector& version, Seconds patience);
  /// Returns once the head has changed since it was last read, or after `timeout`.
  void await_news(Seconds timeout);

 private:
  /// Runs `read` on the tracker. If a new run has taken over the URL, follows that run.
  std::optional<Record> read_head(const std::function<std::optional<Record>(HeadTracker&)>& read);

  const nlohmann::json granted_;
  const std::shared_ptr<Store> store_;
  SubscriberOptions options_;
  const StreamContext context_;
  Reporter reporter_;
  std::optional<HeadTracker> tracker_;
  Digest newest_digest_;
  std::atomic<uint64_t> newest_ = 0;
};

/// What a server is to hold.
struct Target {
  std::shared_ptr<WatchedStream> stream;
  VersionSelector version;
  bool follows = false;
  bool complete = false;
  /// What the caller expects, if not empty: the version's digest in hex, and the stream's id.
  std::string digest = {};
  std::string stream_id = {};
  Seconds patience{20};

  bool asks_the_same(const Target& other) const;
  /// The version that the target now names. Throws Conflict if it is not as expected.
  Record resolve() const;
};

}  // namespace weightpulse
