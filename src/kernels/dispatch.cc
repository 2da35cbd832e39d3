#include <weightpulse/error.h>
#include <weightpulse/execution.h>

#include "base/text.h"
#include "kernels/kernels.h"

namespace weightpulse {
namespace kernels {
namespace {

const Kernels& choose() {
  const std::optional<std::string> wanted = environment("WEIGHTPULSE_SIMD");
  std::string names;
  for (const Kernels& target : available()) {
    if (!wanted || target.name == *wanted) return target;
    names += concat(names.empty() ? "" : ", ", target.name);
  }
  throw InvalidArgument(
      concat("WEIGHTPULSE_SIMD is ", quote(wanted.value_or("")), ", but this CPU runs ", names));
}

}  // namespace

const Kernels& active() {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace kernels

std::string_view simd_target() { return kernels::active().name; }

}  // namespace weightpulse
