#pragma once

#include <weightpulse/execution.h>

#include <string>

/// The Python bindings compile progress_bar.cc too.
namespace weightpulse::cli {

/// A progress bar on one line of stderr. Only one thread may use a bar at a time.
class ProgressBar {
 public:
  /// A stage that ends within `delay` shows nothing.
  explicit ProgressBar(Seconds delay) : delay_(delay) {}

  void draw(std::string_view stage, uint64_t done, uint64_t total);
  void erase();

 private:
  Seconds delay_;
  bool is_shown_ = false;
  uint64_t done_ = UINT64_MAX;
  std::chrono::time_point<std::chrono::steady_clock, Seconds> due_;
};

/// Such as "1.25 MB".
std::string human_bytes(uint64_t bytes);
std::string fixed(double value, int decimals);

}  // namespace weightpulse::cli
