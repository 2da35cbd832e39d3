#pragma once

#include <weightpulse/execution.h>

#include <span>

namespace weightpulse {

/// Seconds since 1970, to the millisecond.
double wall_time();

/// An interruptible sleep.
void pause_for(Seconds wait);

/// While a SimulatedClock lives, it replaces the clock and the thread scheduler, on this thread and
/// on the Tasks that this thread starts. That lets a simulation make time jump and replay an order
/// of events.
class SimulatedClock {
 public:
  SimulatedClock();
  SimulatedClock(const SimulatedClock&) = delete;
  SimulatedClock& operator=(const SimulatedClock&) = delete;
  virtual ~SimulatedClock();

  /// The clock in force on this thread, or null.
  static SimulatedClock*& current();
  /// Lets other threads run, until `ready` or for a while.
  virtual void suspend(const std::function<bool()>& /*ready*/) {}
  /// Returns what a new thread should run in place of `body`.
  virtual std::function<void()> enrol(std::function<void()> body) { return body; }
  /// Returns true if the simulation has filled `bytes` in place of the system's random generator.
  /// Random names decide the order of keys, and a replay must keep that order.
  virtual bool draw(std::span<uint8_t> /*bytes*/) { return false; }

  double now = 1e9;

 private:
  SimulatedClock* outer_;
};

}  // namespace weightpulse
