#pragma once

#include <cstddef>
#include <cstdint>

/// Two make-believe GPUs, stricter than real ones. Their memory faults unless their own queued work
/// touches it, and work runs only once somebody waits for it. These calls are for the tests, in
/// C++ and in Python. With STAND_IN_ALONE set there is one GPU, and with STAND_IN_FAULTY the first
/// that is used sums wrongly.
#pragma GCC visibility push(default)
extern "C" {

/// What the backend did. A test may change it while no call is under way.
struct StandInCounters {
  int64_t to_gpu;  ///< Bytes, as are the next four.
  int64_t to_host;
  int64_t held;
  int64_t peak;
  int64_t pinned;
  int64_t allocations;
  int64_t failing_allocation;  ///< All fail from this one on, counted as above. 0 for none.
  int64_t most_held;  ///< An allocation on a GPU fails if `held` would pass this, unless 0.
};
StandInCounters* stand_in_counters();

/// What the calling thread has asked for.
struct StandInCalls {
  int64_t waits;
  int64_t launches;
  int64_t copies;
  int64_t to_host;  ///< Bytes.
};
StandInCalls* stand_in_calls();

/// Has `work` run in the middle of kernels, as another stream's might. Null ends that.
void stand_in_before_each_phase(void (*work)(void*), void* argument);

/// Zeros, which are not counted. They end at the end of a page.
uint8_t* stand_in_allocate(int gpu, size_t size);
void stand_in_free(uint8_t* data);
void stand_in_enqueue(int gpu, void* stream, void (*work)(void*), void* argument);
void stand_in_synchronize(int gpu, void* stream);
}
#pragma GCC visibility pop
