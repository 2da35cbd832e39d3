#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string_view>

namespace weightpulse {

#pragma GCC visibility push(default)

using Seconds = std::chrono::duration<double>;

/// Reports how many bytes of a stage are done. Called from any thread, one call at a time.
using Progress = std::function<void(std::string_view stage, uint64_t done, uint64_t total)>;

/// How a call uses the machine. These settings never change the result.
struct Execution {
  unsigned threads = 0;  ///< 0 takes the cores that the process may use, up to 16.
  Progress progress = {};
};

/// Makes the library's calls on this thread interruptible for as long as the scope lives.
/// The library calls `check` between pieces of work and while waiting; an exception from `check`
/// ends the call as any failure would. Update::commit is never interrupted.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  std::function<void()> check_;
  const std::function<void()>* outer_;
};

/// The library's release, such as "0.1.0".
std::string_view version();

/// The instruction set that the kernels use. The variable WEIGHTPULSE_SIMD overrides the choice.
std::string_view simd_target();

#pragma GCC visibility pop

}  // namespace weightpulse
