#include "console.h"

#include <unistd.h>
#include <weightpulse/error.h>

#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace weightpulse::cli {
namespace {

std::string dump(const Json& data) {
  return data.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace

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

Execution Console::execution() {
  if (::isatty(STDERR_FILENO) == 0) return {threads};
  return {threads, [this](std::string_view stage, uint64_t done, uint64_t total) {
            draw(stage, done, total);
          }};
}

void Console::draw(std::string_view stage, uint64_t done, uint64_t total) {
  constexpr size_t kWidth = 30;
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (done >= total) erase_bar();
  if (done >= total || now - drawn_ < std::chrono::milliseconds(50)) return;
  drawn_ = now;
  bar_shown_ = true;
  const size_t filled = kWidth * done / total;
  std::cerr << "\r" + std::string(stage) + " [" + std::string(filled, '#') +
                   std::string(kWidth - filled, '.') + "] " + human_bytes(done) + " of " +
                   human_bytes(total) + "\033[K";
}

void Console::erase_bar() {
  if (std::exchange(bar_shown_, false)) std::cerr << "\r\033[K";
}

void Console::result(const Json& data, const std::string& text) { print(json ? dump(data) : text); }

void Console::print(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  erase_bar();
  std::cout << text << '\n' << std::flush;
  // A reader such as `head` may leave early, which is no fault.
  if (!std::cout && errno != EPIPE) throw IoError("cannot write to standard output");
  std::cout.clear();
}

void Console::warn(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  erase_bar();
  std::cerr << (json ? dump({{"warning", message}}) : "warning: " + printable(message)) + "\n";
}

void Console::fail(std::string_view kind, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  erase_bar();
  std::cerr << (json ? dump({{"error", kind}, {"message", message}})
                     : std::string(kind) + ": " + printable(message)) +
                   "\n";
}

}  // namespace weightpulse::cli
