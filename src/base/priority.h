#pragma once

#include "base/interrupt.h"

namespace weightpulse {

/// Lets urgent work have the processors and the network, by pausing the work that is behind it.
/// That work still runs at least half of the time, so urgent work may wait for it.
class Priority {
 public:
  /// While an Urgent lives, `give_way` waits.
  class Urgent {
   public:
    explicit Urgent(Priority& priority);
    Urgent(const Urgent&) = delete;
    Urgent& operator=(const Urgent&) = delete;
    ~Urgent();

   private:
    Priority& priority_;
  };

  /// While a Behind lives, this thread and its helpers give way to `priority`, unless that is null.
  class Behind {
   public:
    explicit Behind(Priority* priority);
    Behind(const Behind&) = delete;
    Behind& operator=(const Behind&) = delete;
    ~Behind();

   private:
    Priority* outer_;
  };

  /// What this thread is behind, or null.
  static Priority* ahead();
  /// Call between small pieces of work. Interruptible.
  static void give_way();

 private:
  /// Servers close a connection that is idle for 20 s.
  static constexpr Seconds kLongestPause{10};

  std::mutex mutex_;
  std::condition_variable changed_;
  unsigned urgent_ = 0;
  Seconds credit_ = kLongestPause;          ///< How long a pause could last as of `since_`.
  Clock::time_point since_ = Clock::now();  ///< When `urgent_` last became or ceased to be 0.
};

}  // namespace weightpulse
