#include "stream/publish/pending_size.h"

#include <weightpulse/error.h>

#include "base/backoff.h"

namespace weightpulse {

ByteCount::operator uint64_t() const { return source_ ? source_->wait() : bytes_; }
bool ByteCount::is_known() const { return !source_ || source_->is_known(); }

void PendingSize::advance(Stage stage) {
  const std::scoped_lock lock(mutex_);
  stage_ = std::max(stage_, stage);
  changed_.notify_all();
}

void PendingSize::set(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  bytes_ = bytes;
  changed_.notify_all();
}

bool PendingSize::is_known() const {
  const std::scoped_lock lock(mutex_);
  return bytes_ || (stage_ == Stage::kEnded && !look_);
}

uint64_t PendingSize::wait() {
  // Bound the wait: a rank that has failed cannot say so until the next collective, which this
  // waiting rank is holding up.
  constexpr Seconds kPatience{30};
  if (!is_known()) check_not_forked(process_);
  std::unique_lock lock(mutex_);
  wait_until(changed_, lock, [&] { return bytes_ || stage_ != Stage::kCoding; });
  const Clock::time_point deadline = deadline_after(kPatience);
  Backoff backoff(Seconds(0.002), Seconds(0.25));
  while (!bytes_) {
    const bool is_last = stage_ == Stage::kEnded || Clock::now() >= deadline;
    lock.unlock();
    try {
      if (const std::optional<uint64_t> found = look_ ? look_() : std::nullopt) set(*found);
    } catch (const Error& error) {
      // The upload meets the same fault, so `publish` or `flush` will throw it.
      if (error.kind() == ErrorKind::kCancelled) throw;
    }
    lock.lock();
    if (is_last) break;
    wait_until(
        changed_, lock, [&] { return bytes_ || stage_ == Stage::kEnded; },
        deadline_after(backoff.next()));
  }
  return bytes_.value_or(0);
}

}  // namespace weightpulse
