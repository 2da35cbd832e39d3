#pragma once

#include <weightpulse/store.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct GpuReport {
  std::string name;
  std::vector<Check> checks;  ///< The detail of one that passed is its speed.
};

/// Gives each GPU every pass to run, on synthetic weights, and compares the results with the CPU's.
/// Throws NotFound if there is no plug-in, driver or GPU.
std::vector<GpuReport> doctor_gpus();

#pragma GCC visibility pop

}  // namespace weightpulse
