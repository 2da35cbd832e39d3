#pragma once

#include <unistd.h>

#include "base/task.h"
#include "base/trouble_log.h"
#include "stream/fleet/board.h"

namespace weightpulse {

/// Keeps a board in a store, on a thread of its own, so that nobody waits for that store. Threads
/// may share it. In a forked child it does nothing.
class Courier {
 public:
  struct Pace {
    Seconds gap;        ///< The least time between two writes.
    Seconds heartbeat;  ///< The most.
  };
  using Edit = std::function<bool(Board&)>;

  /// `refresh` may edit the board before each write.
  Courier(std::shared_ptr<Store> store, std::string key, Pace pace, Warn warn, Edit refresh = {});
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier();

  /// Calls `change` under the lock that `refresh` has too. True means that it is worth sending.
  void edit(const Edit& change);
  Board board() const;
  /// Lets the thread run, once there is something to send.
  void start();
  /// Ends the thread, after a short try at what is unsent.
  void stop();

 private:
  struct State;
  void run();

  const int process_ = ::getpid();
  std::unique_ptr<State> state_;
};

}  // namespace weightpulse
