#pragma once

#include <unistd.h>
#include <weightpulse/publisher.h>

#include "base/interrupt.h"

namespace weightpulse {

/// The size of a patch or anchor that is coded in the background. Threads may share it.
class PendingSize {
 public:
  /// Looks up the size that another rank works out; empty until that rank has. May throw Error.
  using Look = std::function<std::optional<uint64_t>()>;

  /// With no `look`, this rank works out the size and calls `set`.
  explicit PendingSize(Look look) : look_(std::move(look)) {}

  void note_coded() { advance(Stage::kCoded); }
  void set(uint64_t bytes);
  /// This rank will do no more for the patch.
  void note_ended() { advance(Stage::kEnded); }

  bool is_known() const;
  uint64_t wait();

 private:
  enum class Stage : uint8_t { kCoding, kCoded, kEnded };
  void advance(Stage stage);

  const Look look_;
  const int process_ = ::getpid();
  mutable BriefMutex mutex_;
  BriefCondition changed_;
  Stage stage_ = Stage::kCoding;
  std::optional<uint64_t> bytes_;
};

}  // namespace weightpulse
