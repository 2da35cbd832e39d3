#pragma once

#include <weightpulse/error.h>

#include "stream/format/keyring.h"

namespace weightpulse {

/// Whether the stored bytes are missing, damaged or forged, so that others may serve instead.
bool is_bad_data(const Error& error);

/// What every operation on a stream needs: its store, the keyring and the caller's options.
/// Threads may share it.
class StreamContext {
 public:
  StreamContext(std::shared_ptr<Store> store, StreamOptions options);

  Store& store() const { return *store_; }
  const Keyring& keyring() const { return keyring_; }
  const Execution& execution() const { return options_.execution; }
  /// The only stream to accept, unless it is empty.
  const std::string& required_id() const { return options_.stream_id; }
  void warn(const std::string& message) const;
  /// Names a key of the store in a message.
  std::string label(const std::string& key) const;

 private:
  std::shared_ptr<Store> store_;
  StreamOptions options_;
  Keyring keyring_;
};

}  // namespace weightpulse
