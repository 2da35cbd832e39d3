#include "serve/head_watcher.h"

#include <weightpulse/error.h>

#include <utility>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {

HeadWatcher::HeadWatcher(Store& store, Metrics& metrics,
                         std::function<void(const std::string&)> warn)
    : store_(store),
      metrics_(metrics),
      warn_(std::move(warn)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void HeadWatcher::stop() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

void HeadWatcher::publish(std::optional<Bytes> bytes) {
  const std::scoped_lock lock(mutex_);
  healthy_ = true;
  if (head_ && head_->bytes == bytes) return;
  if (bytes) ++metrics_.head_changes;
  std::string tag = bytes ? concat('"', to_hex(sha256(*bytes)), '"') : "";
  head_ = {std::move(bytes), std::move(tag)};
  changed_.notify_all();
}

void HeadWatcher::read_local() {
  const std::scoped_lock in_order(reading_);
  publish(store_.get(key_names::kHead, {.length = key_names::kMaxRecordBytes}));
}

void HeadWatcher::watch(const std::stop_token& stop) {
  const InterruptScope scope([&] {
    if (stop.stop_requested()) throw Cancelled("the server is stopping");
  });
  Backoff backoff(Seconds(0.25), Seconds(5));
  std::optional<Bytes> known;
  Seconds pause(0);
  while (!stop.stop_requested()) {
    try {
      pause_for(std::exchange(pause, Seconds(0)));
      known = store_.watch(key_names::kHead, key_names::kMaxRecordBytes, known,
                           Seconds(healthy_ ? 20 : 0));
      if (store_.is_local()) {
        read_local();
      } else {
        publish(known);
      }
      backoff.reset();
    } catch (const std::exception& error) {
      if (stop.stop_requested()) return;
      healthy_ = false;
      ++metrics_.upstream_errors;
      if (warn_) warn_(concat(error.what(), "; trying again"));
      pause = backoff.next();
    }
  }
}

HeadWatcher::Head HeadWatcher::wait(const std::string& known, Seconds timeout) {
  // So that a version can be read the moment that its publisher returns.
  if (store_.is_local()) read_local();
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::seconds(5), [&] { return head_ || stopped_; });
  changed_.wait_until(lock, deadline_after(timeout),
                      [&] { return !head_ || head_->tag != known || stopped_; });
  if (!head_) throw StoreError(concat(store_.name(), " has not answered yet"));
  return *head_;
}

}  // namespace weightpulse
