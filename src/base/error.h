#pragma once

#include <weightpulse/error.h>

namespace weightpulse {

/// Throws the exception class of `kind`.
template <int Kind = static_cast<int>(ErrorKind::kCancelled)>
[[noreturn]] void throw_error(ErrorKind kind, const std::string& message) {
  if constexpr (Kind > static_cast<int>(ErrorKind::kInvalidArgument)) {
    if (static_cast<int>(kind) != Kind) throw_error<Kind - 1>(kind, message);
  }
  throw ErrorOf<static_cast<ErrorKind>(Kind)>(message);
}

}  // namespace weightpulse
