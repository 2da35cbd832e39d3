#include "stream/read/head_tracker.h"

#include <cmath>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {

HeadTracker::HeadTracker(const StreamContext& context, std::optional<Seconds> max_age)
    : context_(context), max_age_(max_age) {
  if (max_age_ && !(max_age_->count() >= 0)) throw InvalidArgument("max_age must be 0 s or more");
}

void HeadTracker::remember(const std::string& stream, uint64_t sequence,
                           const std::optional<Version>& held) {
  if (stream_.empty()) stream_ = stream;
  if (stream != stream_ || sequence <= highest_) return;
  highest_ = sequence;
  highest_time_ = held && held->sequence == sequence ? std::optional(held->time) : std::nullopt;
  newest_.reset();
  sealed_.reset();
}

void HeadTracker::remember_moves(const std::string& stream,
                                 const std::map<std::string, uint64_t>& moves) {
  if (stream != stream_) return;
  for (const auto& [name, move] : moves) moves_[name] = std::max(moves_[name], move);
}

TrustError HeadTracker::earlier_move(const Record& tag) const {
  return TrustError(concat(context_.store().name(), " offers move ", tag.move, " of tag ",
                           quote(tag.tag), ", but move ", moves_.at(tag.tag),
                           " was seen before: a stale cache or a rollback"));
}

bool HeadTracker::is_outdated(const Record& tag) const {
  if (!moves_.contains(tag.tag) || moves_.at(tag.tag) <= tag.move) return false;
  context_.warn_once(earlier_move(tag), "keeping to the later one");
  return true;
}

void HeadTracker::note_move(const Record& tag) {
  if (tag.tag.empty()) return;
  if (moves_[tag.tag] > tag.move) throw earlier_move(tag);
  moves_[tag.tag] = tag.move;
}

void HeadTracker::check_age(const Version& version) const {
  const double age = wall_time() - version.time;
  if (max_age_ && std::abs(age) > max_age_->count()) {
    throw TrustError(concat("the newest version of ", context_.store().name(), " is ",
                            std::round(std::abs(age) * 10) / 10,
                            age > 0 ? " s old" : " s in the future, so a clock is wrong",
                            ", and the limit is ", max_age_->count(), " s"));
  }
}

std::string HeadTracker::describe_rollback() const {
  return concat(context_.store().name(), " offers ",
                offered_ == 0 ? "nothing" : concat("version ", offered_), ", but version ",
                highest_, " was seen before: a stale cache or a rollback");
}

/// Tells a rollback from a stale cache. A stale cache serves a head that was committed before the
/// newest, while after a rollback a new trainer commits the old numbers again at a later time. Of
/// two versions with one number, the later is followed.
bool HeadTracker::has_diverged(const Record& offered) const {
  const Version& version = offered.version;
  if (!highest_time_ || version.sequence > highest_) return false;
  // A single writer never reuses a number, whatever its clock does.
  if (newest_ && newest_->writer == offered.writer) return false;
  if (version.sequence < highest_) return version.time > *highest_time_;
  return newest_ && version.digest != newest_->version.digest && version.time < *highest_time_;
}

void HeadTracker::take(std::optional<Bytes> sealed) {
  std::optional<Record> record;
  if (sealed) record = open_head(context_, *sealed);
  if (record && !stream_.empty() && record->stream != stream_) {
    const std::string message =
        concat(context_.store().name(), " now holds another stream (", quote(record->stream),
               ", not ", quote(stream_), "); ", remedy_);
    if (context_.keyring().checks_signatures()) throw TrustError(message);
    throw Conflict(message);
  }
  if (record && has_diverged(*record)) {
    throw TrustError(concat(context_.store().name(), " offers a version ", record->version.sequence,
                            " that does not lead to version ", highest_,
                            ", which was seen before: a trainer has published after a rollback; ",
                            remedy_));
  }
  if (emptiness_ && record) {
    emptiness_->clear(context_.store().name() + " now holds a stream");
  } else if (emptiness_ && !sealed_ && !context_.store().refusal()) {
    emptiness_->report(concat("nothing has been published to ", context_.store().name(),
                              "; waiting, but check the URL"));
  }
  const bool is_new = sealed != sealed_;
  sealed_ = std::move(sealed);
  offered_ = record ? record->version.sequence : 0;
  if (offered_ < highest_) {
    if (is_new) context_.warn(describe_rollback() + "; keeping the newer one");
    return;
  }
  if (record) {
    stream_ = record->stream;
    highest_time_ = record->version.time;
  }
  highest_ = offered_;
  newest_ = std::move(record);
}

std::optional<Record> HeadTracker::wait(uint64_t after, Seconds timeout,
                                        const std::optional<Digest>& held) {
  const auto has_news = [&] {
    if (!newest_) return false;
    const Version& version = newest_->version;
    return version.sequence > after ||
           (version.sequence == after && held && version.digest != *held);
  };
  const auto deadline = deadline_after(timeout);
  // If a newer version is already known, check for a still newer version without waiting.
  Seconds left = has_news() ? Seconds(0) : timeout;
  do {
    if (max_age_) left = std::min(left, *max_age_);
    take(context_.store().watch(key_names::kHead, key_names::kMaxRecordBytes, sealed_, left));
    if (newest_) check_age(newest_->version);
    if (has_news()) return newest_;
    left = deadline - Clock::now();
  } while (left > Seconds(0));
  return std::nullopt;
}

Record HeadTracker::current(Seconds timeout) {
  std::optional<Record> record = wait(0, timeout);
  if (context_.store().refusal()) throw_empty(context_);
  if (offered_ < highest_ && (!record || context_.keyring().checks_signatures()))
    throw TrustError(describe_rollback());
  if (!record) throw_empty(context_);
  return std::move(*record);
}

}  // namespace weightpulse
