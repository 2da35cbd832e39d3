#include "console.h"

#include <unistd.h>
#include <weightpulse/error.h>

#include <iostream>
#include <nlohmann/json.hpp>

namespace weightpulse::cli {
namespace {

std::string dump(const Json& data) {
  return data.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace

Execution Console::execution() {
  if (::isatty(STDERR_FILENO) == 0) return {threads};
  return {threads, [this](std::string_view stage, uint64_t done, uint64_t total) {
            const std::scoped_lock lock(mutex_);
            bar_.draw(stage, done, total);
          }};
}

bool Console::is_for_a_person() const { return !json && ::isatty(STDOUT_FILENO) != 0; }

void Console::result(const Json& data, const std::string& text) { print(json ? dump(data) : text); }

void Console::print(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  bar_.erase();
  std::cout << text << '\n' << std::flush;
  // A reader such as `head` may leave early, which is no fault.
  if (!std::cout && errno != EPIPE) throw IoError("cannot write to standard output");
  std::cout.clear();
}

void Console::warn(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  bar_.erase();
  std::cerr << (json ? dump({{"warning", message}}) : "warning: " + printable(message)) + "\n";
}

void Console::fail(std::string_view kind, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  bar_.erase();
  std::cerr << (json ? dump({{"error", kind}, {"message", message}})
                     : std::string(kind) + ": " + printable(message)) +
                   "\n";
}

}  // namespace weightpulse::cli
