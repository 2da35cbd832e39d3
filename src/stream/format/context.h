#pragma once

#include <weightpulse/error.h>

#include "store/monitor.h"
#include "stream/format/background.h"
#include "stream/format/keyring.h"

namespace weightpulse {

/// Whether the stored bytes are missing, damaged or forged, so that another route may still work.
bool is_bad_data(const Error& error);

/// What every operation on a stream needs: its store, the keyring and the caller's options.
/// Threads may share it.
class StreamContext {
 public:
  StreamContext(std::shared_ptr<Store> store, StreamOptions options);

  MonitoredStore& store() const { return store_; }
  Background& background() const { return background_; }
  const StreamOptions& options() const { return options_; }
  const Keyring& keyring() const { return keyring_; }
  const Execution& execution() const { return options_.execution; }
  /// The id of the only stream to accept. If empty, any stream is accepted.
  const std::string& required_id() const { return options_.stream_id; }
  void warn(const std::string& message) const;
  const Warn& logger() const { return options_.warn; }
  /// Warns, once, of a bad key that is being worked around.
  void warn_once(const Error& fault, std::string_view remedy) const;
  /// Names a key of the store in a message.
  std::string label(const std::string& key) const;

 private:
  StreamOptions options_;
  mutable MonitoredStore store_;
  Keyring keyring_;
  mutable OutageLog faults_;
  mutable Background background_;
};

}  // namespace weightpulse
