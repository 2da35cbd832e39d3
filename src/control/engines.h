#pragma once

#include <weightpulse/internal/updater.h>

#include "control/messages.h"

namespace weightpulse {

/// Takes the engines of one server through an update.
class Engines {
 public:
  struct Order {
    nlohmann::json settings;  ///< Those that the call was granted.
    Version version;
    /// A tagged version may have been pruned, and then only its tag leads to it.
    std::optional<std::string> tag = {};
    bool complete = false;
    bool keeps_kv = false;
    /// Memory that cannot be read cannot show what somebody else has written to it.
    bool has_unreadable_memory = false;
  };
  struct Events {
    /// The engines' memory may no longer hold the version that it held.
    std::function<void()> writing;
    /// A write or a proof has failed.
    std::function<void()> unproved;
  };

  /// `options` must outlive this object.
  Engines(const UpdaterOptions& options, Events events)
      : options_(options), events_(std::move(events)) {}

  /// Fetches while the engines generate, writes between two steps, and proves. If the write or the
  /// proof fails, it loads every tensor once. Only the fetch can be interrupted.
  ServerUpdate update(Order order) const;
  bool is_held() const;

 private:
  /// Nothing if the memory was replaced, so that the fetch no longer fits it.
  std::optional<ServerUpdate> attempt(Order& order, bool& has_failed_to_write) const;
  nlohmann::json ask(const std::string& method, const nlohmann::json& request) const;
  /// Polls until every rank has carried `request` out.
  nlohmann::json await(const nlohmann::json& request) const;
  Seconds await_pause() const;
  void hold() const;

  const UpdaterOptions& options_;
  const Events events_;
};

}  // namespace weightpulse
