#pragma once

#include <weightpulse/store.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct GpuReport {
  std::string name;
  std::vector<Check> checks;  ///< For a check that passed, `detail` is the measured speed.
};

/// Runs every kind of pass on each GPU, on synthetic weights, and checks it against the CPU.
/// Throws NotFound if there is no plug-in, driver or GPU.
std::vector<GpuReport> doctor_gpus();

#pragma GCC visibility pop

}  // namespace weightpulse
