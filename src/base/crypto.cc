#include "base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {

void check_openssl(bool succeeded, std::string_view action) {
  if (!succeeded) throw IoError(concat("OpenSSL could not ", action));
}

Sha256 sha256(ByteView bytes) {
  Sha256 hash = {};
  check_openssl(
      EVP_Digest(bytes.data(), bytes.size(), hash.data(), nullptr, EVP_sha256(), nullptr) == 1,
      "compute SHA-256");
  return hash;
}

Sha256 hmac_sha256(ByteView key, ByteView message) {
  Sha256 hash = {};
  check_openssl(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), message.data(),
                     message.size(), hash.data(), nullptr) != nullptr,
                "compute an HMAC");
  return hash;
}

Bytes random_bytes(size_t count) {
  Bytes bytes(count);
  check_openssl(RAND_bytes(bytes.data(), static_cast<int>(count)) == 1, "draw random bytes");
  return bytes;
}

bool same_secret(std::string_view a, std::string_view b) {
  const Sha256 first = sha256(as_bytes(a));
  const Sha256 second = sha256(as_bytes(b));
  return CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

}  // namespace weightpulse
