#include "progress_bar.h"

#include <iomanip>
#include <iostream>
#include <sstream>
#include <utility>

namespace weightpulse::cli {

std::string fixed(double value, int decimals) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(decimals) << value;
  return out.str();
}

std::string human_bytes(uint64_t bytes) {
  if (bytes < 1000) return std::to_string(bytes) + " B";
  double value = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  for (; value >= 999.5; prefixes.remove_prefix(1)) value /= 1000;
  return fixed(value, value < 9.995 ? 2 : 1) + " " + prefixes.front() + "B";
}

void ProgressBar::draw(std::string_view stage, uint64_t done, uint64_t total) {
  constexpr size_t kWidth = 30;
  const auto now = std::chrono::steady_clock::now();
  if (done < std::exchange(done_, done < total ? done : UINT64_MAX)) due_ = now + delay_;
  if (done >= total) erase();
  if (done >= total || now < due_) return;
  due_ = now + Seconds(0.05);
  is_shown_ = true;
  const size_t filled = kWidth * done / total;
  std::cerr << "\r" + std::string(stage) + " [" + std::string(filled, '#') +
                   std::string(kWidth - filled, '.') + "] " + human_bytes(done) + " of " +
                   human_bytes(total) + "\033[K";
}

void ProgressBar::erase() {
  if (std::exchange(is_shown_, false)) std::cerr << "\r\033[K";
}

}  // namespace weightpulse::cli
