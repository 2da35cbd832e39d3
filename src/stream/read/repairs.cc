#include "stream/read/repairs.h"

#include "base/text.h"

namespace weightpulse {

void Repairs::note(const StreamContext& context, const std::string& finding) {
  constexpr int kMaxRepairs = 8;
  if (++count_ > kMaxRepairs) {
    count_ = 0;
    throw BaseMismatch(concat(finding, "; after ", kMaxRepairs,
                              " repairs in a row, something else must be writing to the weights"));
  }
  context.warn(finding + "; repairing the weights");
}

}  // namespace weightpulse
