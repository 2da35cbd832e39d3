#pragma once

#include <weightpulse/bytes.h>

#include <array>

namespace weightpulse {

using Sha256 = std::array<uint8_t, 32>;

Sha256 sha256(ByteView bytes);
Sha256 hmac_sha256(ByteView key, ByteView message);
/// From the operating system's secure generator.
Bytes random_bytes(size_t count);
/// Compares in a time that does not reveal where two secrets differ.
bool same_secret(std::string_view a, std::string_view b);

/// Throws unless `succeeded`. For OpenSSL calls that fail only when memory or the library is broken.
void check_openssl(bool succeeded, std::string_view action);

}  // namespace weightpulse
