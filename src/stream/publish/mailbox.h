#pragma once

#include <weightpulse/group.h>
#include <weightpulse/store.h>

#include "base/crypto.h"

namespace weightpulse {

/// Lets each rank leave one message for the others in the store, from any thread. Collectives
/// cannot do this, since only the caller's thread may take part in them.
///
/// The messages are encrypted under a key that never leaves the ranks, so the store can neither
/// read nor forge them. They are objects of their version, and are pruned with it.
class Mailbox {
 public:
  /// Collective.
  Mailbox(Group& group, uint64_t sequence);

  void post(Store& store, unsigned rank, ByteView message) const;
  /// The message of `rank`. Empty until that rank has posted. Throws CorruptData.
  std::optional<Bytes> look(Store& store, unsigned rank) const;

 private:
  std::string key_of(unsigned rank) const;

  uint64_t sequence_;
  Sha256 names_;
  Sha256 secret_;
};

}  // namespace weightpulse
