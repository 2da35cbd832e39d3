#pragma once

#include <weightpulse/bytes.h>
#include <weightpulse/execution.h>

#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "progress_bar.h"

namespace weightpulse::cli {

using Json = nlohmann::ordered_json;

/// Results go to stdout; progress, warnings and errors to stderr. Threads may share it.
class Console {
 public:
  bool json = false;
  unsigned threads = 0;

  /// Draws a progress bar if stderr is a terminal.
  Execution execution();
  /// Whether results go to a terminal, as text.
  bool is_for_a_person() const;
  /// Prints `data` under --json, and otherwise `text`.
  void result(const Json& data, const std::string& text);
  void print(const std::string& text);
  void warn(const std::string& message);
  void fail(std::string_view kind, const std::string& message);

 private:
  std::mutex mutex_;
  ProgressBar bar_{Seconds(0.05)};
};

}  // namespace weightpulse::cli
