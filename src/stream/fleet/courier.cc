#include "stream/fleet/courier.h"

#include <weightpulse/error.h>

#include "base/backoff.h"
#include "base/text.h"

namespace weightpulse {

struct Courier::State {
  const std::shared_ptr<Store> store;
  const std::string key;
  const Pace pace;
  TroubleLog failures;
  const Edit refresh;

  std::mutex mutex = {};
  std::condition_variable changed = {};
  Board board = {};
  bool has_news = false;
  bool may_run = true;
  std::unique_ptr<Task> task = {};
};

Courier::Courier(std::shared_ptr<Store> store, std::string key, Pace pace, Warn warn, Edit refresh)
    : state_(new State{std::move(store), std::move(key), pace, TroubleLog(std::move(warn)),
                       std::move(refresh)}) {}

Courier::~Courier() {
  stop();
  // Its condition variable would wait for the parent's thread.
  if (process_ != ::getpid()) std::ignore = state_.release();
}

void Courier::edit(const Edit& change) {
  if (process_ != ::getpid()) return;
  const std::scoped_lock lock(state_->mutex);
  state_->has_news |= change(state_->board);
  if (state_->has_news) state_->changed.notify_all();
  if (state_->may_run && !state_->task && !state_->board.is_empty())
    state_->task = std::make_unique<Task>([this] { run(); });
}

Board Courier::board() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->board;
}

void Courier::start() {
  edit([&](Board& /*board*/) {
    state_->may_run = true;
    return false;
  });
}

void Courier::stop() {
  constexpr Seconds kLastTry{2};
  if (process_ != ::getpid()) return;
  std::unique_lock lock(state_->mutex);
  state_->may_run = false;
  const std::unique_ptr<Task> task = std::move(state_->task);
  state_->changed.notify_all();
  lock.unlock();
  const InterruptScope uninterrupted({});
  if (task) task->wait(kLastTry);
}

void Courier::run() {
  State& own = *state_;
  Backoff backoff(Seconds(0.25), Seconds(10));
  std::unique_lock lock(own.mutex);
  while (true) {
    wait_until(
        own.changed, lock, [&] { return own.has_news || !own.may_run; },
        deadline_after(own.pace.heartbeat));
    if (!std::exchange(own.has_news, false) && !own.may_run) return;
    if (own.refresh) own.refresh(own.board);
    own.board.expire();
    if (own.board.is_empty()) continue;
    const Board board = own.board;
    lock.unlock();
    bool is_sent = false;
    try {
      check_interrupt();
      own.store->put(own.key, BlobView(board.encode()));
      is_sent = true;
      backoff.reset();
      own.failures.clear(concat("reports reach ", own.store->name(), " again"));
    } catch (const Error& error) {
      check_interrupt();
      own.failures.report(concat("cannot report to ", own.store->name(),
                                 ", which does not affect syncing: ", error.what()));
    }
    lock.lock();
    if (!is_sent && !own.may_run) return;
    own.has_news |= !is_sent;
    wait_until(
        own.changed, lock, [&] { return !own.may_run; },
        deadline_after(is_sent ? own.pace.gap : backoff.next()));
  }
}

}  // namespace weightpulse
