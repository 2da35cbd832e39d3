#include "serve/head_watcher.h"

#include <weightpulse/error.h>

#include <utility>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

HeadWatcher::Head head_of(std::optional<Bytes> bytes) {
  std::string tag = bytes ? concat('"', to_hex(sha256(*bytes)), '"') : "";
  return {std::move(bytes), std::move(tag)};
}

}  // namespace

HeadWatcher::HeadWatcher(MonitoredStore& store, ChunkCache* cache, Metrics& metrics)
    : store_(store), cache_(cache), metrics_(metrics), task_([this] { watch(); }) {}

void HeadWatcher::stop() {
  task_.stop();
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

void HeadWatcher::publish(std::optional<Bytes> bytes) {
  const std::scoped_lock lock(mutex_);
  if (head_ && head_->bytes == bytes) return;
  if (bytes) ++metrics_.head_changes;
  head_ = head_of(std::move(bytes));
  changed_.notify_all();
}

void HeadWatcher::read_local() {
  const std::scoped_lock in_order(reading_);
  publish(store_.get(key_names::kHead, {.length = key_names::kMaxRecordBytes}));
}

void HeadWatcher::watch() {
  Backoff backoff(Seconds(0.25), Seconds(2));
  std::optional<Bytes> known;
  Seconds wait(0);
  while (true) {
    check_interrupt();
    try {
      // The wait is short, so that a frozen upstream is noticed soon.
      known = store_.watch(key_names::kHead, key_names::kMaxRecordBytes, known,
                           std::exchange(wait, Seconds(2)));
      has_answered_ = true;
      if (cache_ == nullptr) {
        read_local();
      } else {
        cache_->keep_head(known);
        publish(known);
      }
      backoff.reset();
    } catch (const std::exception& error) {
      check_interrupt();
      ++metrics_.upstream_errors;
      store_.note_failure(error.what());
      store_.report_outage();
      pause_for(backoff.next());
      wait = Seconds(0);
    }
  }
}

std::optional<Bytes> HeadWatcher::last() {
  if (store_.is_local()) read_local();
  const std::scoped_lock lock(mutex_);
  return head_ ? head_->bytes : std::nullopt;
}

bool HeadWatcher::is_store_up() {
  return has_answered_ && store_.time_unavailable() < MonitoredStore::kBriefOutage &&
         !store_.refusal();
}

HeadWatcher::Head HeadWatcher::wait(const std::string& known, Seconds timeout) {
  // A local head is read now, so that a version is visible the moment that its publisher returns.
  if (store_.is_local()) read_local();
  std::unique_lock lock(mutex_);
  const auto is_known = [&] { return head_ || stopped_; };
  for (int second = 0; second < 5 && !is_known(); ++second) {
    if (changed_.wait_for(lock, std::chrono::seconds(1), is_known) || cache_ == nullptr) continue;
    // A head that an earlier relay left in the cache may belong to another run. So that head is
    // served only if the upstream is unavailable, and not if the upstream is merely slow.
    lock.unlock();
    const bool is_unavailable = store_.time_unavailable() > Seconds(0);
    lock.lock();
    if (std::optional<Bytes> kept = cache_->kept_head(); kept && is_unavailable && !head_)
      head_ = head_of(std::move(kept));
  }
  changed_.wait_until(lock, deadline_after(timeout),
                      [&] { return !head_ || head_->tag != known || stopped_; });
  if (!head_) throw StoreError(concat(store_.name(), " has not answered yet"));
  return *head_;
}

}  // namespace weightpulse
