#pragma once

#include <weightpulse/bytes.h>

#include <array>

namespace weightpulse {

using Sha256 = std::array<uint8_t, 32>;

Sha256 sha256(ByteView bytes);
Sha256 hmac_sha256(ByteView key, ByteView message);
/// From the operating system's secure generator.
Bytes random_bytes(size_t count);

inline constexpr size_t kTagBytes = 16;
/// Appends `plain` under AES-256-GCM, then its tag. One key must never see a `counter` twice.
void encrypt(const Sha256& key, uint64_t counter, ByteView plain, Bytes& out);
/// Decrypts in place and drops the tag. Returns false if the bytes are not authentic.
bool decrypt(const Sha256& key, uint64_t counter, Bytes& bytes);

/// Compares in a time that does not reveal where two secrets differ.
bool same_secret(std::string_view a, std::string_view b);

/// Whether `key` belongs to the first certificate of `chain`. Both are PEM with no passphrase.
bool is_key_pair(std::string_view chain, std::string_view key);

/// Throws IoError unless `succeeded`. For OpenSSL calls that fail only when memory runs out or
/// OpenSSL is broken.
void check_openssl(bool succeeded, std::string_view action);

}  // namespace weightpulse
