#include "stream/read/retry.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"

namespace weightpulse {

void repeat_forever(const StreamContext& context, const std::function<void(Seconds)>& round) {
  constexpr Seconds kRound{20};
  Backoff backoff(Seconds(0.25), Seconds(5));
  OutageLog log(context.logger());
  Seconds wait(0);
  for (bool first = true;; first = false) {
    try {
      check_interrupt();
      round(wait);
      if (context.store().time_unavailable() <= Seconds(0))
        log.clear(concat("following ", context.store().name(), " works again"));
      backoff.reset();
      wait = kRound;
    } catch (const Error& error) {
      const ErrorKind kind = error.kind();
      const bool may_pass =
          is_bad_data(error) || kind == ErrorKind::kStoreError || kind == ErrorKind::kIoError;
      if (!may_pass || (first && kind == ErrorKind::kTrustError)) throw;
      // Drop the numbers, which differ from try to try, so that one fault is logged once.
      std::string cause = error.what();
      std::erase_if(cause, [](char c) { return c == '.' || (c >= '0' && c <= '9'); });
      if (kind != ErrorKind::kStoreError || !context.store().report_outage())
        log.report(concat(to_string(kind), ": ", error.what(), "; trying again"), cause);
      pause_for(backoff.next());
      wait = Seconds(0);
    }
    if (const Progress& progress = context.execution().progress) progress("following", 1, 1);
  }
}

}  // namespace weightpulse
