#pragma once

#include <semaphore.h>

#include <iostream>

#include "base/clock.h"
#include "support/noise.h"

namespace weightpulse::test {

/// Lets one thread run at a time, and picks the next by a seed, so that any run can be replayed.
class Scheduler final : public SimulatedClock {
 public:
  explicit Scheduler(uint64_t seed)
      : seed_(seed),
        random_(seed),
        names_(~seed),
        running_(threads_.emplace_back(std::make_shared<Thread>())) {}

  uint64_t pick(uint64_t count) { return random_() % count; }

  bool draw(std::span<uint8_t> bytes) override {
    std::ranges::generate(bytes, [this] { return static_cast<uint8_t>(names_()); });
    return true;
  }

  void suspend(const std::function<bool()>& ready) override {
    const std::shared_ptr<Thread> self = running_;
    self->ready = &ready;
    pass_on();
    ::sem_wait(&self->turn);
    self->ready = nullptr;
  }
  /// Lets the others go on, as far as they can or for a while.
  void stall() {
    suspend([] { return false; });
  }
  void await(const std::function<bool()>& ready) {
    while (!ready()) suspend(ready);
  }

  std::function<void()> enrol(std::function<void()> body) override {
    return
        [this, self = threads_.emplace_back(std::make_shared<Thread>()), body = std::move(body)] {
          ::sem_wait(&self->turn);
          body();
          std::erase(threads_, self);
          pass_on();
        };
  }

 private:
  struct Thread {
    Thread() { ::sem_init(&turn, 0, 0); }
    Thread(const Thread&) = delete;
    Thread& operator=(const Thread&) = delete;
    ~Thread() { ::sem_destroy(&turn); }

    sem_t turn = {};  // Unlike std::binary_semaphore, it does not spin before it sleeps.
    const std::function<bool()>* ready = nullptr;  ///< Null if it can simply run.
  };

  /// Waking a thread that is not ready stands for a timeout.
  void pass_on() {
    if (++switches_ > 5'000'000) {
      std::cerr << "seed " << seed_ << " does not end\n";
      std::abort();
    }
    std::vector<std::shared_ptr<Thread>> able;
    for (const auto& thread : threads_) {
      if (thread->ready == nullptr || (*thread->ready)()) able.push_back(thread);
    }
    const auto& among = able.empty() || pick(32) == 0 ? threads_ : able;
    const std::shared_ptr<Thread> next = running_ = among[pick(among.size())];
    ::sem_post(&next->turn);
  }

  uint64_t seed_;
  Random random_;
  Random names_;
  std::vector<std::shared_ptr<Thread>> threads_;
  std::shared_ptr<Thread> running_;
  uint64_t switches_ = 0;
};

}  // namespace weightpulse::test
