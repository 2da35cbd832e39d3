#include "stream/read/retry.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"

namespace weightpulse {

void repeat_forever(const StreamContext& context, const std::function<void()>& round) {
  Backoff backoff(Seconds(0.25), Seconds(10));
  for (bool first = true;; first = false) {
    try {
      check_interrupt();
      round();
      backoff.reset();
    } catch (const Error& error) {
      const ErrorKind kind = error.kind();
      const bool may_pass =
          is_bad_data(error) || kind == ErrorKind::kStoreError || kind == ErrorKind::kIoError;
      if (!may_pass || (first && kind == ErrorKind::kTrustError)) throw;
      context.warn(concat(to_string(kind), ": ", error.what(), "; trying again"));
      pause_for(backoff.next());
    }
  }
}

}  // namespace weightpulse
