#pragma once

#include <weightpulse/execution.h>

namespace weightpulse {

/// Seconds since 1970, to the millisecond.
double wall_time();

/// An interruptible sleep.
void pause_for(Seconds wait);

/// While one lives, those two use it on this thread in place of the real time, which lets a
/// simulation make the clock jump.
class SimulatedClock {
 public:
  SimulatedClock();
  SimulatedClock(const SimulatedClock&) = delete;
  SimulatedClock& operator=(const SimulatedClock&) = delete;
  ~SimulatedClock();

  double now = 1e9;

 private:
  SimulatedClock* outer_;
};

}  // namespace weightpulse
