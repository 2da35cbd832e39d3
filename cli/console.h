#pragma once

#include <weightpulse/bytes.h>
#include <weightpulse/execution.h>

#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace weightpulse::cli {

using Json = nlohmann::ordered_json;

/// Results go to stdout; progress, warnings and errors to stderr. Threads may share it.
class Console {
 public:
  bool json = false;
  unsigned threads = 0;

  /// Draws a progress bar if stderr is a terminal.
  Execution execution();
  /// Prints `data` under --json, and otherwise `text`.
  void result(const Json& data, const std::string& text);
  void print(const std::string& text);
  void warn(const std::string& message);
  void fail(std::string_view kind, const std::string& message);

 private:
  void draw(std::string_view stage, uint64_t done, uint64_t total);
  void erase_bar();

  std::mutex mutex_;
  bool bar_shown_ = false;
  std::chrono::steady_clock::time_point drawn_ = std::chrono::steady_clock::now();
};

/// Such as "1.25 MB".
std::string human_bytes(uint64_t bytes);
std::string fixed(double value, int decimals);

}  // namespace weightpulse::cli
