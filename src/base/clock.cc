#include "base/clock.h"

#include <thread>
#include <utility>

#include "base/interrupt.h"

namespace weightpulse {

SimulatedClock*& SimulatedClock::current() {
  thread_local SimulatedClock* simulated = nullptr;
  return simulated;
}

SimulatedClock::SimulatedClock() : outer_(std::exchange(current(), this)) {}
SimulatedClock::~SimulatedClock() { current() = outer_; }

double wall_time() {
  if (const SimulatedClock* simulated = SimulatedClock::current()) return simulated->now;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<double>(std::chrono::duration_cast<std::chrono::milliseconds>(now).count()) /
         1000;
}

void pause_for(Seconds wait) {
  // Pauses have jitter, which a seeded run must not see.
  if (SimulatedClock* simulated = SimulatedClock::current()) {
    simulated->now += 1;
    simulated->suspend([] { return false; });
    check_interrupt();
    return;
  }
  const auto deadline = deadline_after(wait);
  while (Clock::now() < deadline) {
    std::this_thread::sleep_until(std::min(deadline, Clock::now() + kInterruptPeriod));
    check_interrupt();
  }
}

}  // namespace weightpulse
