#pragma once

#include <weightpulse/bytes.h>

#include <functional>

namespace weightpulse {

#pragma GCC visibility push(default)

/// The processes of one trainer.
struct Ranks {
  unsigned rank = 0;
  /// Gives every rank the bytes of each, in order of rank. Called only on the caller's thread.
  std::function<std::vector<Bytes>(ByteView)> all_gather;
};

/// Ranks that fail together. One thread uses it at a time.
class Group {
 public:
  /// A group of one.
  Group();
  explicit Group(Ranks ranks);

  unsigned rank() const { return ranks_.rank; }

  /// Every rank calls this. If `work` throws anything on any rank, this throws on all, and the
  /// group stays in step. That rank gets its own exception. The others get an Error of the same
  /// kind, or Cancelled if it was no Error. Calls may nest.
  void together(const std::function<void()>& work);
  /// Within `together`: gives every rank the bytes of each. Throws if a rank has failed instead.
  std::vector<Bytes> exchange(ByteView own = {});

  /// After `together` has thrown: whether the failure arose on this rank, and not on another.
  bool failed_here() const { return state_ == State::kFailedHere; }

 private:
  /// After either kind of failure, the other ranks know of it or cannot be told.
  enum class State : uint8_t { kWorking, kFailedHere, kFailedElsewhere };

  [[gnu::visibility("hidden")]] std::vector<Bytes> gather(ByteView own, uint8_t error_kind);

  Ranks ranks_;
  State state_ = State::kWorking;
};

#pragma GCC visibility pop

}  // namespace weightpulse
