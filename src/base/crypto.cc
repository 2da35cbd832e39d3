#include "base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <weightpulse/error.h>

#include <memory>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/fork.h"
#include "base/text.h"

namespace weightpulse {
namespace {

/// Runs AES-256-GCM over `in`, and writes or checks `tag`.
bool run_gcm(bool encrypting, const Sha256& key, uint64_t counter, ByteView in, uint8_t* out,
             uint8_t* tag) {
  const ForkDelay delay;
  std::array<uint8_t, 12> nonce = {};
  store(nonce.data(), counter);
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owner(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* context = owner.get();
  int size = 0;
  check_openssl(context != nullptr && in.size() <= INT32_MAX &&
                    EVP_CipherInit(context, EVP_aes_256_gcm(), key.data(), nonce.data(),
                                   encrypting ? 1 : 0) == 1 &&
                    (in.empty() || EVP_CipherUpdate(context, out, &size, in.data(),
                                                    static_cast<int>(in.size())) == 1),
                "run AES-GCM");
  if (!encrypting && EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_SET_TAG, kTagBytes, tag) != 1)
    return false;
  if (EVP_CipherFinal_ex(context, out + size, &size) != 1) return false;
  return !encrypting || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, kTagBytes, tag) == 1;
}

}  // namespace

void encrypt(const Sha256& key, uint64_t counter, ByteView plain, Bytes& out) {
  out.resize(out.size() + plain.size() + kTagBytes);
  uint8_t* tag = out.data() + out.size() - kTagBytes;
  check_openssl(run_gcm(true, key, counter, plain, tag - plain.size(), tag), "encrypt");
}

bool decrypt(const Sha256& key, uint64_t counter, Bytes& bytes) {
  if (bytes.size() < kTagBytes) return false;
  const size_t size = bytes.size() - kTagBytes;
  const bool authentic =
      run_gcm(false, key, counter, {bytes.data(), size}, bytes.data(), &bytes[size]);
  bytes.resize(authentic ? size : 0);
  return authentic;
}

void check_openssl(bool succeeded, std::string_view action) {
  if (!succeeded) throw IoError(concat("OpenSSL could not ", action));
}

Sha256 sha256(ByteView bytes) {
  const ForkDelay delay;
  Sha256 hash = {};
  check_openssl(
      EVP_Digest(bytes.data(), bytes.size(), hash.data(), nullptr, EVP_sha256(), nullptr) == 1,
      "compute SHA-256");
  return hash;
}

Sha256 hmac_sha256(ByteView key, ByteView message) {
  const ForkDelay delay;
  Sha256 hash = {};
  check_openssl(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), message.data(),
                     message.size(), hash.data(), nullptr) != nullptr,
                "compute an HMAC");
  return hash;
}

Bytes random_bytes(size_t count) {
  const ForkDelay delay;
  Bytes bytes(count);
  SimulatedClock* simulated = SimulatedClock::current();
  if (simulated != nullptr && simulated->draw(bytes)) return bytes;
  check_openssl(RAND_bytes(bytes.data(), static_cast<int>(count)) == 1, "draw random bytes");
  return bytes;
}

bool is_key_pair(std::string_view chain, std::string_view key) {
  const auto reader = [](std::string_view pem) {
    return std::shared_ptr<BIO>(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                                BIO_free);
  };
  // Without this, OpenSSL would ask for a key's passphrase at the terminal.
  const auto no_passphrase = [](char*, int, int, void*) { return 0; };
  const std::shared_ptr<X509> certificate(
      PEM_read_bio_X509(reader(chain).get(), nullptr, no_passphrase, nullptr), X509_free);
  const std::shared_ptr<EVP_PKEY> secret(
      PEM_read_bio_PrivateKey(reader(key).get(), nullptr, no_passphrase, nullptr), EVP_PKEY_free);
  return certificate && secret && X509_check_private_key(certificate.get(), secret.get()) == 1;
}

bool same_secret(std::string_view a, std::string_view b) {
  const Sha256 first = sha256(as_bytes(a));
  const Sha256 second = sha256(as_bytes(b));
  return CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

}  // namespace weightpulse
