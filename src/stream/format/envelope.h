#pragma once

#include "stream/format/keyring.h"

/// The four lines around every commit record and catalog: format, body, signature and checksum.
namespace weightpulse {

/// Encrypts `body`, one line of text, if `keyring` has a secret, and signs it if `keyring` can.
/// `format` is 2 for a body that a reader of format 1 would misread.
Bytes seal(std::string_view body, const Keyring& keyring, int format = 1);

/// Checks the checksum alone, which takes no keys. Throws CorruptData.
void check_sealed(ByteView sealed, const std::string& label);

struct Unsealed {
  std::string body;
  bool is_signed;
};

/// Checks the checksum and signature before anything else is read. `label` names the record in
/// errors. Throws CorruptData, UnsupportedFormat or TrustError.
Unsealed unseal(ByteView sealed, const Keyring& keyring, const std::string& label);

}  // namespace weightpulse
