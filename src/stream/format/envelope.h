#pragma once

#include "stream/format/keyring.h"

/// The four lines around every commit record and catalog: format, body, signature and checksum.
namespace weightpulse {

/// Encrypts `body`, one line of text, if `keyring` has a secret, and signs it if `keyring` can.
Bytes seal(std::string_view body, const Keyring& keyring);

struct Unsealed {
  std::string body;
  bool is_signed;
};

/// Checks the checksum and signature before anything else is read. `label` names the record in
/// errors. Throws CorruptData, UnsupportedFormat or TrustError.
Unsealed unseal(ByteView sealed, const Keyring& keyring, const std::string& label);

}  // namespace weightpulse
