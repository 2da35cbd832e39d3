#pragma once

#include <string>
#include <string_view>

// The parts of a tensor's name, which dots divide into words.
namespace weightpulse {

/// "a.b" of "a.b.c", and nothing of "a".
inline std::string owner_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return std::string(name.substr(0, dot == std::string_view::npos ? 0 : dot));
}

/// "c" of "a.b.c".
inline std::string_view last_word(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

}  // namespace weightpulse
