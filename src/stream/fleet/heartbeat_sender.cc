#include "stream/fleet/heartbeat_sender.h"

#include <weightpulse/error.h>

#include <utility>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/text.h"

namespace weightpulse {

HeartbeatSender::HeartbeatSender(std::shared_ptr<Store> store, Pace pace, Warn warn,
                                 Prepare prepare)
    : store_(std::move(store)),
      pace_(pace),
      prepare_(std::move(prepare)),
      failures_(std::move(warn)) {}

void HeartbeatSender::forget_parent() {
  if (process_ == ::getpid()) return;
  process_ = ::getpid();
  task_.reset();
  registry_ = {};
  has_news_ = is_sending_ = false;
}

void HeartbeatSender::edit(const Edit& change) {
  const std::scoped_lock lock(mutex_);
  forget_parent();
  has_news_ |= change(registry_);
  if (has_news_) changed_.notify_all();
  if (may_run_ && !task_ && !registry_.is_empty())
    task_ = std::make_unique<Task>([this] { run(); });
}

WorkerRegistry HeartbeatSender::registry() const {
  const std::scoped_lock lock(mutex_);
  return registry_;
}

void HeartbeatSender::start() {
  edit([&](WorkerRegistry& /*registry*/) {
    may_run_ = true;
    return false;
  });
}

void HeartbeatSender::note_readers_time(double time) {
  const std::scoped_lock lock(mutex_);
  lead_ = std::max(lead_, Seconds(time - wall_time()));
}

void HeartbeatSender::await_sent(Seconds timeout) {
  const InterruptScope uninterrupted({});
  std::unique_lock lock(mutex_);
  wait_until(changed_, lock, [&] { return !has_news_ && !is_sending_; }, deadline_after(timeout));
}

void HeartbeatSender::stop() {
  constexpr Seconds kLastTry{2};
  std::unique_lock lock(mutex_);
  forget_parent();
  may_run_ = false;
  const std::unique_ptr<Task> task = std::move(task_);
  changed_.notify_all();
  lock.unlock();
  const InterruptScope uninterrupted({});
  if (task) task->wait(kLastTry);
}

void HeartbeatSender::run() {
  Backoff backoff(Seconds(0.25), Seconds(10));
  std::unique_lock lock(mutex_);
  while (true) {
    wait_until(
        changed_, lock, [&] { return has_news_ || !may_run_; }, deadline_after(pace_.heartbeat));
    if (!std::exchange(has_news_, false) && !may_run_) return;
    const std::string key = prepare_(registry_);
    registry_.expire();
    if (registry_.is_empty()) continue;
    const WorkerRegistry registry = registry_;
    const Seconds lead = lead_;
    is_sending_ = true;
    lock.unlock();
    bool is_sent = false;
    try {
      check_interrupt();
      store_->put(key, BlobView(registry.encode(lead)));
      is_sent = true;
      backoff.reset();
      failures_.clear(concat("reports reach ", store_->name(), " again"));
    } catch (const Error& error) {
      check_interrupt();
      failures_.report(concat("cannot report to ", store_->name(),
                              ", which does not affect syncing: ", error.what()));
    }
    lock.lock();
    is_sending_ = false;
    if (!is_sent && !may_run_) return;
    has_news_ |= !is_sent;
    changed_.notify_all();
    wait_until(
        changed_, lock, [&] { return !may_run_; },
        deadline_after(is_sent ? pace_.gap : backoff.next()));
  }
}

}  // namespace weightpulse
