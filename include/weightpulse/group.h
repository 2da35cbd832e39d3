#pragma once

#include <weightpulse/bytes.h>

#include <functional>

namespace weightpulse {

#pragma GCC visibility push(default)

/// The processes of one trainer.
struct Ranks {
  unsigned rank = 0;
  /// Returns the bytes that each rank passed, in order of rank. Called only on the caller's thread.
  std::function<std::vector<Bytes>(ByteView)> all_gather;
};

/// Ranks that fail together. One thread at a time may use a Group.
class Group {
 public:
  /// A group with a single rank.
  Group();
  explicit Group(Ranks ranks);

  unsigned rank() const { return ranks_.rank; }

  /// Every rank calls this. If `work` throws anything on any rank, the call throws on all ranks,
  /// and the group stays in step. The failed rank gets its own exception. The other ranks get an
  /// Error of the same kind, or Cancelled if the exception was not an Error. Calls may nest.
  void together(const std::function<void()>& work);
  /// Within `together`: returns the bytes that each rank passed, or throws if a rank has failed.
  std::vector<Bytes> exchange(ByteView own = {});

  /// After `together` has thrown: whether the failure arose on this rank, and not on another.
  bool failed_here() const { return state_ == State::kFailedHere; }

 private:
  /// In both failed states, the other ranks either know of the failure or cannot be told.
  enum class State : uint8_t { kWorking, kFailedHere, kFailedElsewhere };

  [[gnu::visibility("hidden")]] std::vector<Bytes> gather(ByteView own, uint8_t error_kind);

  Ranks ranks_;
  State state_ = State::kWorking;
};

#pragma GCC visibility pop

}  // namespace weightpulse
